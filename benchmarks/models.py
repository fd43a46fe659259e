"""The pretrained models that benchmarks use."""

from pathlib import Path

from trimtab.store import hub

POLICY = "distilbert/distilgpt2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def download(name: str) -> Path:
    _, commit = hub.pin_model(name, store=None)
    return hub.download_model(name, commit, "*.safetensors")
