"""Scorers that are models. Each takes text and tokenises it itself, so it need not share the policy's ids."""

import json
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModel, AutoModelForSequenceClassification, PreTrainedModel

from trimtab.errors import InputError
from trimtab.models.batching import by_length, pad
from trimtab.models.hardware import autocast, best_device, narrow, uses_bf16
from trimtab.models.loading import load_model, load_tokenizer
from trimtab.models.packing import Branch
from trimtab.models.reward import RewardModel, scored_ids
from trimtab.models.settings import Content, Precision
from trimtab.models.text import as_text, fill_template


class CausalScorer:
    """A reward model's raw score. A text past its context loses its start."""

    def __init__(self, model: RewardModel) -> None:
        self.model = model.freeze().to(best_device())

    def __call__(self, prompts: list[Content], responses: list[str]) -> list[float]:
        codec, branches = self.model.codec, []
        for prompt, response in zip(prompts, responses, strict=True):
            ids = codec.keep_end(scored_ids(codec, prompt, response), codec.context)
            shared = codec.encode(prompt)
            shared = shared if ids[: len(shared)] == shared else []
            branches.append(Branch(shared, ids[len(shared) :], 1))
        return self.model.read(branches).tolist()


def label_index(folder: Path, label: str | None, name: str) -> int:
    labels = json.loads((folder / "config.json").read_bytes()).get("id2label", {"0": "LABEL_0", "1": "LABEL_1"})
    for index, known in labels.items():
        if known.casefold() == (label or "").casefold() or (label is None and len(labels) == 1):
            return int(index)
    raise InputError(f"The classifier {name} needs `label` to be one of {', '.join(labels.values())}.")


class Classifier:
    """The log-odds of one label or, if the outputs are independent, its logit."""

    def __init__(self, model: PreTrainedModel, folder: Path, label: int, template: str, precision: Precision) -> None:
        self.model, self.label, self.template = model.to(best_device()), label, template
        self.tokenizer, context = load_tokenizer(folder)
        self.tokenizer.truncation_side = "left"  # the response matters most
        self.limit = min(context, self.tokenizer.model_max_length)
        self.bf16 = uses_bf16(precision, model.device)
        if self.bf16:
            narrow(model.requires_grad_(False))

    def __call__(self, prompts: list[Content], responses: list[str]) -> list[float]:
        ids = self.tokenizer(_texts(self.template, prompts, responses), truncation=True, max_length=self.limit)
        logits = by_length(self._logits, [row or [self.tokenizer.eos_token_id] for row in ids["input_ids"]])
        if logits.shape[1] == 1 or self.model.config.problem_type == "multi_label_classification":
            return logits[:, self.label].tolist()
        others = logits.index_fill(1, torch.tensor(self.label), -torch.inf)
        return (logits[:, self.label] - others.logsumexp(1)).tolist()

    @torch.no_grad()
    def _logits(self, rows: list[list[int]]) -> Tensor:
        padding = self.model.config.pad_token_id
        if padding is None and len(rows) > 1:  # it could not find a padded row's end
            return torch.cat([self._logits([row]) for row in rows])
        ids, mask = pad(rows, self.model.device, value=padding or 0)
        with autocast(self.model.device, self.bf16):
            return self.model(input_ids=ids, attention_mask=mask.long()).logits.float()


def classifier(folder: Path, label: int, template: str, precision: Precision) -> Classifier:
    return Classifier(load_model(AutoModelForSequenceClassification, folder), folder, label, template, precision)


class Similarity:
    """The cosine between a text's embedding and a review's."""

    def __init__(self, folder: Path, review: str, template: str) -> None:
        from sentence_transformers import SentenceTransformer

        load_model(AutoModel, folder, new_heads=("pooler",))  # sentence-transformers does not load strictly
        self.encoder = SentenceTransformer(str(folder), device=str(best_device()), trust_remote_code=False)
        self.template, self.review = template, self._embed([review])[0]

    def __call__(self, prompts: list[Content], responses: list[str]) -> list[float]:
        return (self._embed(_texts(self.template, prompts, responses)) @ self.review).tolist()

    def _embed(self, texts: list[str]) -> Tensor:
        return self.encoder.encode(
            texts, batch_size=64, convert_to_tensor=True, normalize_embeddings=True, show_progress_bar=False
        )


def _texts(template: str, prompts: list[Content], responses: list[str]) -> list[str]:
    return [as_text(fill_template(template, p), response) for p, response in zip(prompts, responses, strict=True)]
