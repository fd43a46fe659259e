"""Scorers that are models. Each takes text and tokenises it itself, so it need not share the policy's ids."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from trimtab.config.core import Precision
from trimtab.data.batching import by_length, pad
from trimtab.data.codec import Codec
from trimtab.data.tokenizer import load_tokenizer
from trimtab.errors import InputError
from trimtab.models import reward
from trimtab.models.half_precision import cast_frozen_to_bf16
from trimtab.models.hardware import autocast, best_device, uses_bf16
from trimtab.models.loading import load_frozen
from trimtab.models.packing import Branch
from trimtab.models.reward import EncoderRewardModel, RewardModel, readable_tokens
from trimtab.scorers.base import Completions, Scorer, Scores
from trimtab.scorers.context_limit import ContextLimit, token_counts


class CausalScorer:
    """A reward model's raw score."""

    def __init__(self, model: RewardModel) -> None:
        self.model = model.freeze().to(best_device())
        self.limit = ContextLimit("reward model", model.codec.context)

    def __call__(self, batch: Completions) -> Scores:
        codec, branches, lengths, own_lengths = self.model.codec, [], [], []
        finished = batch.finished or [True] * len(batch.prompts)
        for prompt, response, is_finished in zip(batch.prompts, batch.responses, finished, strict=True):
            ids = codec.scored_ids(prompt, response, is_finished)
            lengths.append(len(ids))
            own_lengths.append(len(ids) - len(codec.encode(prompt)) + 1)  # a start token may stay
            if len(ids) > codec.context:
                ids = codec.scored_within_context(prompt, response, is_finished)
            branches.append(Branch(ids, 1))
        return self.limit.scores(batch, self.model.read(branches).tolist(), lengths, own_lengths)


class EncoderScorer:
    """The raw score of a reward model that was trained on an encoder."""

    def __init__(self, model: EncoderRewardModel) -> None:
        self.model = model.freeze().to(best_device())
        self.limit = ContextLimit("reward model", model.limit)

    def __call__(self, batch: Completions) -> Scores:
        texts = list(map(self.model.codec.scored_ids, batch.prompts, batch.responses))
        values = by_length(lambda rows: self.model.read([Branch(ids, 1) for ids in rows]), texts).tolist()
        lengths = [len(ids) + len(self.model.closing) for ids in texts]
        return self.limit.scores(batch, values, lengths, token_counts(self.model.codec.tokenizer, batch.answers))


class Classifier:
    """The log-odds of one label or, if the outputs are independent, its logit."""

    def __init__(
        self, model: PreTrainedModel, folder: Path, label: int, template: str, precision: Precision, as_chat: bool
    ) -> None:
        self.model, self.label, self.template, self.as_chat = model.to(best_device()), label, template, as_chat
        self.tokenizer, context = load_tokenizer(folder)
        self.tokenizer.truncation_side = "left"  # the response matters most
        self.limit = ContextLimit("classifier", readable_tokens(model, self.tokenizer, context))
        self.bf16 = uses_bf16(precision, model.device)
        if self.bf16:
            cast_frozen_to_bf16(model.requires_grad_(False))

    def __call__(self, batch: Completions) -> Scores:
        texts = batch.texts(self.template, self.as_chat)
        lengths, own_lengths = token_counts(self.tokenizer, texts), token_counts(self.tokenizer, batch.answers)
        return self.limit.scores(batch, self._log_odds(texts).tolist(), lengths, own_lengths)

    def _log_odds(self, texts: list[str]) -> Tensor:
        ids = self.tokenizer(texts, truncation=True, max_length=self.limit.tokens)
        logits = by_length(self._logits, [row or [self.tokenizer.eos_token_id] for row in ids["input_ids"]])
        if logits.shape[1] == 1 or self.model.config.problem_type == "multi_label_classification":
            return logits[:, self.label]
        others = logits.index_fill(1, torch.tensor(self.label), -torch.inf)
        return logits[:, self.label] - others.logsumexp(1)

    @torch.no_grad()
    def _logits(self, rows: list[list[int]]) -> Tensor:
        padding = self.model.config.pad_token_id
        if padding is None and len(rows) > 1:  # it could not find a padded row's end
            return torch.cat([self._logits([row]) for row in rows])
        ids, mask = pad(rows, self.model.device, value=padding or 0)
        with autocast(self.model.device, self.bf16):
            return self.model(input_ids=ids, attention_mask=mask.long()).logits.float()


def load_reward_model(folder: Path, template: str, precision: Precision, as_chat: bool = False) -> Scorer:
    """Load any classifier with one output. A causal one is read in packed rows, which is faster."""
    if (folder / reward.SETTINGS).exists():
        trained = RewardModel.load(folder, precision)
        return EncoderScorer(trained) if isinstance(trained, EncoderRewardModel) else CausalScorer(trained)
    model = load_frozen(AutoModelForSequenceClassification, folder)
    if (outputs := model.config.num_labels) != 1:
        raise InputError(f"{folder} has {outputs} outputs. Use it as a classifier, with a label.")
    codec = Codec.load(folder, template, as_chat)
    if hasattr(model, "score") and not codec.appends_tokens:
        return CausalScorer(RewardModel(model, codec, precision))
    return Classifier(model, folder, 0, template, precision, as_chat)


def load_classifier(folder: Path, label: int, template: str, precision: Precision, as_chat: bool = False) -> Classifier:
    model = load_frozen(AutoModelForSequenceClassification, folder)
    return Classifier(model, folder, label, template, precision, as_chat)
