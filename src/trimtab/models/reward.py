"""A scalar head on the last real token of a causal backbone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from trimtab.config.core import MemorySettings, Precision
from trimtab.data.batching import INFERENCE_TOKENS, split_by_budget
from trimtab.data.codec import Codec
from trimtab.errors import InputError
from trimtab.models.hardware import at_least_fp32
from trimtab.models.loading import load_model
from trimtab.models.network import Network
from trimtab.models.packing import Branch, final_states
from trimtab.versions import from_json, to_json

SETTINGS = "trimtab-reward.json"


class RewardModel(Network):
    def __init__(self, classifier: PreTrainedModel, codec: Codec, precision: Precision = "auto") -> None:
        super().__init__(codec, precision)
        self.classifier = classifier.eval()

    @property
    def transformer(self) -> PreTrainedModel:
        return self.classifier

    @classmethod
    def new(
        cls,
        backbone: str | Path,
        template: str,
        precision: Precision,
        seed: int,
        memory_settings: MemorySettings = MemorySettings(),
    ) -> Self:
        classifier = load_model(AutoModelForSequenceClassification, backbone, ("score",), num_labels=1)
        if not hasattr(classifier, "score"):
            raise InputError(f"{backbone} is not a causal language model. Set reward.model to one.")
        weight = classifier.score.weight
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
        weight.data.copy_(noise / (weight.shape[1] + 1) ** 0.5)
        return cls(classifier, Codec.load(backbone, template), precision).prepare(memory_settings, seed)

    @classmethod
    def load(cls, folder: Path, precision: Precision = "auto") -> Self:
        template = from_json((folder / SETTINGS).read_bytes(), folder / SETTINGS)["prompt_template"]
        classifier = load_model(AutoModelForSequenceClassification, folder)
        return cls(classifier, Codec.load(folder, template), precision)

    def save(self, folder: Path) -> None:
        # With a padding token, plain transformers can score batches.
        self.classifier.config.pad_token_id = self.codec.tokenizer.pad_token_id = self.codec.padding
        self.classifier.save_pretrained(folder)
        self.codec.tokenizer.save_pretrained(folder)
        (folder / SETTINGS).write_bytes(to_json({"prompt_template": self.codec.template}))

    def forward(self, branches: Sequence[Branch]) -> Tensor:
        """The raw score at each wanted token."""
        with self.autocast():
            states = final_states(self.backbone, branches)
        return self.classifier.score(at_least_fp32(states)).squeeze(-1)

    @torch.no_grad()
    def read(self, branches: Sequence[Branch]) -> Tensor:
        """`forward` without gradients, for any number of branches."""
        runs = split_by_budget([len(branch.prefix) + len(branch.tail) for branch in branches], INFERENCE_TOKENS)
        return torch.cat([self(branches[rows.start : rows.stop]) for rows in runs])
