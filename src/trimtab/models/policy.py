"""A causal language model as a policy. To read a trajectory is to compute its log-probabilities by a forward pass."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trimtab.config.core import Generation, Precision
from trimtab.data.batching import INFERENCE_TOKENS, Batch, pad, pad_to_mask
from trimtab.data.codec import Codec
from trimtab.data.content import Prompt
from trimtab.distributed import ranks
from trimtab.errors import InputError
from trimtab.models import long_rope
from trimtab.models.agreement import disagreement, warn_of_fallback
from trimtab.models.hardware import autocast
from trimtab.models.network import Network
from trimtab.models.packing import Branch, activation_dtype, plain_states
from trimtab.models.vocabulary import Head, output_head, own_head, token_logprobs

HALF_HEAD_TOLERANCE = 0.02  # both heads start from the same states, so they differ by only a few roundings
HEAD_GAIN = 8  # the check enlarges the logits, since a soft cap barely changes small ones


@dataclass(frozen=True)
class Trajectories(Batch):
    """What follows each prompt: the policy's tokens and, between them, any that it did not choose."""

    prompts: list[Prompt]
    tokens: Tensor  # [rows, longest]
    mask: Tensor  # [rows, longest], false at the padding
    # [rows, longest], true where the policy chose the token, or is taught to. Only those earn loss. Default: `mask`.
    sampled: Tensor = field(default=cast(Tensor, None), kw_only=True)

    def __post_init__(self) -> None:
        if self.sampled is None:
            object.__setattr__(self, "sampled", self.mask)

    def ids(self) -> list[list[int]]:
        return [row[:n] for row, n in zip(self.tokens.tolist(), self.mask.sum(1).tolist(), strict=True)]

    def lengths(self) -> list[int]:
        return [len(p.ids) + n for p, n in zip(self.prompts, self.mask.sum(1).tolist(), strict=True)]

    def openings(self) -> list[list[int]]:
        return [prompt.ids for prompt in self.prompts]


class PolicyOutput(NamedTuple):
    logp: Tensor  # [rows, longest], zero where the token was not sampled
    values: Tensor


class Policy(Network):
    samples_own_softmax = True  # false for a subclass that changes `next_token_scores`

    def __init__(
        self, lm: PreTrainedModel, codec: Codec, generation: Generation, precision: Precision = "auto"
    ) -> None:
        super().__init__(codec, precision)
        self.lm = lm.eval()  # dropout would move the ratio from 1 before any update
        self.generation = generation
        self.vocabulary, self.width = lm.get_output_embeddings().weight.shape
        self.value_head = nn.Linear(self.width, 1, device=lm.device, dtype=activation_dtype(lm))
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)

        ends = lm.generation_config.eos_token_id
        ends = [codec.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        self.end_tokens = [token for token in dict.fromkeys(ends) if token is not None]
        by_token = {text: codec.tokens_ending_in(text) for text in generation.stop if len(text) == 1}
        self.stop_tokens = [token for tokens in by_token.values() for token in tokens]
        self.stop_texts = [text for text in generation.stop if not by_token.get(text)]
        long_rope.choose_by_row(self.backbone)

    @property
    def transformer(self) -> PreTrainedModel:
        return self.lm

    def add_end_tokens(self, tokens: list[int]) -> None:
        self.end_tokens = list(dict.fromkeys([*self.end_tokens, *tokens]))

    def is_static(self, settings: Generation) -> bool:
        """Return whether decoding steps have fixed shapes. That pays only where they can be a CUDA graph."""
        return self.device.type == "cuda" if settings.static == "auto" else settings.static

    def reference(self) -> Self:
        """Return a frozen copy of the model that tuning starts from, for the KL. With LoRA, they share weights."""
        return self.frozen_copy().freeze()

    def states(self, trajectories: Trajectories) -> Tensor:
        """The final hidden state before each sampled token: [tokens, width]."""
        self._check_head()
        mask, sampled = trajectories.mask, trajectories.sampled
        firsts = sampled.int().argmax(1)
        rows = zip(trajectories.prompts, trajectories.ids(), firsts.tolist(), strict=True)
        # The last token predicts nothing, so it is left out.
        branches = [Branch(prompt.ids + ids[:-1], wanted=len(ids) - first) for prompt, ids, first in rows]
        in_branches = mask & (torch.arange(mask.shape[1], device=mask.device) >= firsts[:, None])
        return self.final_states(branches)[sampled[in_branches]]

    def head(self, decoding: bool = False) -> Head:
        """Return the function from states to logits. These may be shifted by a constant at each position."""
        self._check_head()
        return (
            output_head(self.lm, self.bf16, decoding) if self.fast_paths.linear_head else own_head(self.lm, self.bf16)
        )

    def logprobs(self, states: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        return token_logprobs(self.head(), states, tokens, self.vocabulary, temperature)

    def taught_logprobs(self, trajectories: Trajectories) -> Tensor:
        """For text that was not sampled, and so has no temperature: [rows, longest], zero where no loss is earned."""
        sampled = trajectories.sampled
        return pad_to_mask(self.logprobs(self.states(trajectories), trajectories.tokens[sampled], 1), sampled)

    def forward(self, trajectories: Trajectories) -> PolicyOutput:
        states, mask = self.states(trajectories), trajectories.sampled
        logp = self.logprobs(states, trajectories.tokens[mask], self.generation.temperature)
        return PolicyOutput(pad_to_mask(logp, mask), pad_to_mask(self.values(states), mask))

    @torch.no_grad()
    def read(self, trajectories: Trajectories, budget: int = INFERENCE_TOKENS) -> PolicyOutput:
        """`forward` without gradients, for any number of responses."""
        sizes = self.sizes(trajectories)
        return PolicyOutput(*ranks.gathered(lambda rows: self(trajectories.take(rows)), sizes, budget))

    def next_token_scores(self, logits: Tensor, states: Tensor) -> Tensor:
        """Return the scores whose softmax is sampled. A subclass can steer sampling here."""
        return logits

    def steered(self, beta: float) -> AbstractContextManager[None]:
        """Return a context in which the policy samples with this steering strength."""
        raise InputError("beta applies only to a policy with steering heads, as from ILQL. Leave it out.")

    def extra_settings(self) -> dict[str, Any]:
        """Return what a subclass saves beside its weights, for `add_heads` to read back."""
        return {}

    def add_heads(self, saved: dict[str, Any]) -> None:
        """Create the heads that the saved settings describe, so that their weights can be loaded."""

    def values(self, states: Tensor) -> Tensor:
        with autocast(self.device, bf16=False):
            return self.value_head(states).squeeze(-1)

    @torch.no_grad()
    def _check_head(self) -> None:
        """Find once how to run the output head separately from the backbone. Refuse a model that is not causal."""
        if self.fast_paths.linear_head is not None:
            return
        name = type(self.lm).__name__
        # Two texts of arbitrary tokens, which differ only in the second. That must not change the first one's state.
        states, with_another_end = self._states([Branch([1, end], 2) for end in (2, 1)], plain_states).split(2)
        if not states.isfinite().all():
            raise InputError(f"{name} has weights that are not finite. Choose another model.")
        if disagreement(lambda: with_another_end[0], states[0], self.tolerance):
            raise InputError(f"{name} lets a token see the tokens after it. Choose a causal language model.")

        # Each fault is a phrase that says how that head differs from the model's logits, or None.
        layer = self.lm.get_output_embeddings()
        tolerance = HALF_HEAD_TOLERANCE if self.bf16 or layer.weight.itemsize == 2 else self.tolerance
        with self.autocast(), layer.register_forward_pre_hook(lambda _, inputs: HEAD_GAIN * inputs[0]):
            logits = self.lm(input_ids=pad([[1, 2]], self.device)[0], use_cache=False).logits[0]
            own_fault = disagreement(lambda: own_head(self.lm, self.bf16)(states), logits, tolerance)
        with self.autocast():
            fault = disagreement(lambda: output_head(self.lm, bf16=False)(HEAD_GAIN * states), logits, tolerance)
        if fault := self.shared_fault(fault):
            if own_fault:
                raise InputError(f"Run on its own, the head of {name} {own_fault}. Choose another model.")
            warn_of_fallback(f"The linear output head for {name}", fault, "the model's own")
        self.fast_paths.linear_head = not fault
