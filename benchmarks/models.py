"""The pretrained models that benchmarks use."""

from pathlib import Path

POLICY = "distilbert/distilgpt2"
CHAT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def download(name: str) -> Path:
    from trimtab.store import hub  # gpu-check imports this file where there is no pydantic

    _, commit = hub.pin_model(name, store=None)
    return hub.download_model(name, commit, "*.safetensors")
