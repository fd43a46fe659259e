"""Fit a reward model to best-of-k comparisons (Ziegler et al. 2019).

The paper scales the untrained model to unit variance on the base policy's samples. Here the comparisons' own
responses serve, so that this stage needs no policy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab.config.core import RewardSettings
from trimtab.data.batching import Batch, Padded, pad, pad_to_mask
from trimtab.data.content import Prompt
from trimtab.models.packing import Branch
from trimtab.models.policy import Trajectories
from trimtab.models.reward import RewardModel
from trimtab.training.loop import Learner, Step
from trimtab.training.randomness import shuffled

SCALING_COMPARISONS = 16


class Comparison(NamedTuple):
    shared: list[int]  # the tokens that all its sequences start with
    tails: list[list[int]]
    best: list[int]  # several, if they tie for first place
    common: int = 0  # how many of the shared tokens follow the prompt
    trained: list[list[bool]] | None = None  # which tokens of each tail the policy wrote, if a tool or a user wrote any


@dataclass(frozen=True)
class Comparisons(Batch):
    rows: list[Comparison]

    def lengths(self) -> list[int]:
        return [len(row.shared) + sum(map(len, row.tails)) for row in self.rows]

    def openings(self) -> list[list[int]]:
        return [row.shared for row in self.rows]

    def padded_sizes(self) -> list[Padded]:
        return [Padded(len(row.tails), len(row.shared) + max(map(len, row.tails))) for row in self.rows]

    def branches(self) -> list[Branch]:
        return [Branch(row.shared + tail, 1) for row in self.rows for tail in row.tails]

    def responses(self, device: torch.device) -> Trajectories:
        """One trajectory a response. Tokens that start all of a row's responses cancel out, and earn no loss."""
        rows = [(row, len(row.shared) - row.common, tail) for row in self.rows for tail in row.tails]
        tokens, mask = pad([row.shared[end:] + tail for row, end, tail in rows], device)
        marks = [(row, each) for row in self.rows for each in row.trained or ([True] * len(t) for t in row.tails)]
        differing, _ = pad([[False] * row.common + each for row, each in marks], device)
        prompts = [Prompt("", row.shared[:end]) for row, end, _ in rows]
        return Trajectories(prompts, tokens, mask, sampled=differing.bool())

    def table(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """One score a branch as [rows, most responses] with -inf in the gaps, and where the best lie."""
        marks = [[index in row.best for index in range(len(row.tails))] for row in self.rows]
        best, present = pad(marks, scores.device)
        return pad_to_mask(scores, present).masked_fill(~present, -torch.inf), best.bool()


def comparison_loss(scores: Tensor, best: Tensor) -> Tensor:
    """Softmax cross-entropy over each row's responses: [rows]."""
    return scores.logsumexp(1) - scores.masked_fill(~best, 0).sum(1) / best.sum(1)


def hits(scores: Tensor, best: Tensor) -> Tensor:
    """Whether each row's top score is a best response's. Tied top scores share the credit: [rows]."""
    top = scores == scores.amax(1, keepdim=True)
    return (top & best).sum(1) / top.sum(1)


class RewardModelling(Learner[Comparisons]):
    settings: RewardSettings

    def __init__(self, model: RewardModel, data: Sequence[Comparison], settings: RewardSettings) -> None:
        super().__init__()
        self.model, self.data, self.settings = model, data, settings
        self.steps = math.ceil(settings.epochs * len(data) / settings.batch_size)

    def batches(self, step: Step) -> Iterator[Comparisons]:
        if step.number == 1:
            self._scale_head(self._comparisons(step.seed, 0, SCALING_COMPARISONS))
        size = self.settings.batch_size
        yield self._comparisons(step.seed, (step.number - 1) * size, size)

    def loss(self, batch: Comparisons) -> dict[str, Tensor]:
        scores, best = batch.table(self.model(batch.branches()))
        return {"loss": comparison_loss(scores, best), "train_accuracy": hits(scores, best)}

    def _comparisons(self, seed: int, start: int, count: int) -> Comparisons:
        stop = min(start + count, self.settings.epochs * len(self.data))
        return Comparisons([self.data[row] for row in shuffled(len(self.data), seed, start, stop)])

    @torch.no_grad()
    def _scale_head(self, batch: Comparisons) -> None:
        std = self.model.read(batch.branches()).std(correction=0)
        self.model.head.weight /= std.clamp(min=1e-2)
