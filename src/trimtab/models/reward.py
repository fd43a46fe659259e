"""A reward model: one output on a causal backbone or an encoder."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from trimtab.config.core import MemorySettings, Precision
from trimtab.data.batching import INFERENCE_TOKENS, pad, split_by_budget
from trimtab.data.codec import Codec
from trimtab.data.tokenizer import explaining_load_errors
from trimtab.models import long_rope
from trimtab.models.families import lm_class, reward_class
from trimtab.models.hardware import at_least_fp32, linear_layers
from trimtab.models.loading import load_frozen, load_to_train
from trimtab.models.network import Network
from trimtab.models.packing import Branch
from trimtab.models.pretrained import follow_umask, save_model
from trimtab.versions import from_json, to_json

SETTINGS, SCORE = "trimtab-reward.json", "trimtab-score.safetensors"
HEADS = ("score", "classifier", "pre_classifier", "pooler", "head")  # what a pretrained backbone may lack


class RewardModel(Network):
    """A scalar head on the last real token of a causal backbone. `new` and `load` also take an encoder."""

    def __init__(self, classifier: PreTrainedModel, codec: Codec, precision: Precision = "auto") -> None:
        super().__init__(codec, precision)
        self.classifier = classifier.eval()
        long_rope.choose_by_row(self.backbone)

    @property
    def transformer(self) -> PreTrainedModel:
        return self.classifier

    @property
    def head(self) -> nn.Linear:
        """The layer that gives the score."""
        return self.classifier.score

    @staticmethod
    def new(
        backbone: str | Path,
        template: str,
        precision: Precision,
        seed: int,
        memory_settings: MemorySettings = MemorySettings(),
        as_chat: bool = False,
    ) -> "RewardModel":
        auto_class, codec = reward_class(backbone), Codec.load(backbone, template, as_chat)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # for the new layers below an encoder's last
            if auto_class is AutoModelForSequenceClassification:
                model = _wrap(
                    load_to_train(auto_class, backbone, memory_settings, HEADS, num_labels=1), codec, precision
                )
            else:
                model = LanguageModelWithScore(load_to_train(auto_class, backbone, memory_settings), codec, precision)
        weight = model.head.weight
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
        weight.data.copy_(noise / (weight.shape[1] + 1) ** 0.5)
        if model.head.bias is not None:  # comparisons cannot teach it, so Adam would only amplify rounding errors
            model.head.bias.requires_grad_(False).zero_()
        return model.prepare(memory_settings, seed)

    @staticmethod
    def resume(folder: Path, precision: Precision, seed: int, memory_settings: MemorySettings) -> "RewardModel":
        """Load a saved reward model to train it further."""
        model = RewardModel.load(folder, precision, partial(load_to_train, settings=memory_settings))
        if model.head.bias is not None:
            model.head.bias.requires_grad_(False)
        return model.prepare(memory_settings, seed)

    @staticmethod
    def load(folder: Path, precision: Precision = "auto", load: Callable[..., Any] = load_frozen) -> "RewardModel":
        codec = Codec.restore(folder, from_json((folder / SETTINGS).read_bytes(), folder / SETTINGS))
        if not (folder / SCORE).exists():
            return _wrap(load(AutoModelForSequenceClassification, folder), codec, precision)
        model = LanguageModelWithScore(load(lm_class(folder), folder), codec, precision)
        with explaining_load_errors(folder / SCORE):
            model.head.load_state_dict(load_file(folder / SCORE))
        return model

    def save(self, folder: Path) -> None:
        # With a padding token, plain transformers can score batches.
        self.classifier.config.get_text_config().pad_token_id = self.codec.tokenizer.pad_token_id = self.codec.padding
        save_model(self.classifier, folder)
        self.codec.tokenizer.save_pretrained(folder)
        (folder / SETTINGS).write_bytes(to_json(self.codec.settings()))

    def forward(self, branches: Sequence[Branch]) -> Tensor:
        """The raw score at each wanted token."""
        return self.head(self.final_states(branches)).squeeze(-1)

    @torch.no_grad()
    def read(self, branches: Sequence[Branch]) -> Tensor:
        """`forward` without gradients, for any number of branches."""
        lengths = [len(branch.ids) for branch in branches]
        runs = split_by_budget(self.sizes_of(lengths), INFERENCE_TOKENS)
        return torch.cat([self(branches[rows.start : rows.stop]) for rows in runs])

    def shared_fault(self, fault: str | None) -> str | None:
        """A frozen reward model is a scorer, which a rank with no samples does not call. So each rank checks alone."""
        return super().shared_fault(fault) if self.head.weight.requires_grad else fault


class LanguageModelWithScore(RewardModel):
    """For a family with no sequence classifier in transformers: its language model, with a scalar head beside it."""

    def __init__(self, lm: PreTrainedModel, codec: Codec, precision: Precision = "auto") -> None:
        super().__init__(lm, codec, precision)
        self.score = nn.Linear(lm.get_output_embeddings().weight.shape[1], 1, bias=False, device=lm.device)

    @property
    def head(self) -> nn.Linear:
        return self.score

    def save(self, folder: Path) -> None:
        super().save(folder)
        save_file(self.score.state_dict(), folder / SCORE)
        follow_umask(folder)


class EncoderRewardModel(RewardModel):
    """An encoder such as BERT, under its own classification head. Tokens see both ways, so texts share no work."""

    def __init__(self, classifier: PreTrainedModel, codec: Codec, precision: Precision = "auto") -> None:
        super().__init__(classifier, codec, precision)
        self.opening, self.closing = _special_tokens(codec.tokenizer)
        self.limit = readable_tokens(classifier, codec.tokenizer, codec.context)

    @property
    def head(self) -> nn.Linear:
        return cast(nn.Linear, list(linear_layers(self.classifier).values())[-1])

    def forward(self, branches: Sequence[Branch]) -> Tensor:
        """The raw score of each whole text."""
        rows = [self._framed(branch.ids) for branch in branches]
        ids, mask = pad(rows, self.device, value=self.codec.padding)
        # The last layer is run again in fp32, since scores in bf16 would often tie.
        head, features = self.head, []
        with head.register_forward_pre_hook(lambda _, inputs: features.extend(inputs)), self.autocast():
            self.classifier(input_ids=ids, attention_mask=mask.long())
        return head(at_least_fp32(features[0])).squeeze(-1)

    def _framed(self, ids: list[int]) -> list[int]:
        """Put a text between the tokenizer's special tokens. One that is too long loses its start."""
        text = ids[len(self.opening) :] if ids[: len(self.opening)] == self.opening else ids
        room = self.limit - len(self.opening) - len(self.closing)
        return self.opening + text[-room:] + self.closing


def readable_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, positions: int) -> int:
    """Return the longest input. RoBERTa counts positions from after its padding index, so its 514 are 512."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return min(positions if padding is None else positions - padding - 1, tokenizer.model_max_length)


def _special_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Return what the tokenizer puts before a text, and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    own = [place for place, is_special in enumerate(encoded["special_tokens_mask"]) if not is_special]
    return encoded["input_ids"][: own[0]], encoded["input_ids"][own[-1] + 1 :]


def _wrap(classifier: PreTrainedModel, codec: Codec, precision: Precision) -> RewardModel:
    kind = RewardModel if hasattr(classifier, "score") else EncoderRewardModel
    return kind(classifier, codec, precision)
