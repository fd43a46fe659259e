"""Supervised fine-tuning: the mean negative log-likelihood of the assistant's tokens.

Rows are packed without attending to each other, and rows that open with the same prompt compute it once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from trimtab.config.core import SFTSettings
from trimtab.data.batching import INFERENCE_TOKENS, Padded, pad, pad_to_mask
from trimtab.data.content import Prompt
from trimtab.data.turns import Demonstration
from trimtab.distributed import ranks
from trimtab.models.policy import Policy, Responses
from trimtab.training.loop import Gains, Learner, Step
from trimtab.training.randomness import Epochs


@dataclass(frozen=True)
class Demonstrations(Responses):
    trained: Tensor  # [rows, longest], true where the token earns loss

    @classmethod
    def of(cls, rows: Sequence[Demonstration], device: torch.device) -> Self:
        starts = [row.trained.index(True) for row in rows]
        tokens, mask = pad([row.ids[start:] for row, start in zip(rows, starts, strict=True)], device)
        trained, _ = pad([row.trained[start:] for row, start in zip(rows, starts, strict=True)], device)
        return cls(
            [Prompt("", row.ids[:start]) for row, start in zip(rows, starts, strict=True)], tokens, mask, trained.bool()
        )


def token_losses(policy: Policy, batch: Demonstrations) -> Tensor:
    """Return the loss of each trained token: [trained tokens]. Only those go through the output head."""
    states = policy.states(batch)[batch.trained[batch.mask]]
    return -policy.logprobs(states, batch.tokens[batch.trained], temperature=1)


@torch.no_grad()
def row_losses(policy: Policy, rows: Sequence[Demonstration], budget: int = INFERENCE_TOKENS) -> Tensor:
    """Return each row's summed loss, over the mean count of trained tokens. Their mean is the loss in nats a token."""

    def compute(part: range) -> list[Tensor]:
        batch = Demonstrations.of([rows[row] for row in part], policy.device)
        return [pad_to_mask(token_losses(policy, batch), batch.trained).sum(1), batch.trained.sum(1)]

    lengths = [len(row.ids) for row in rows]
    sums, counts = ranks.gathered(compute, lengths if policy.packs else [Padded(1, n) for n in lengths], budget)
    return (sums / counts.double().mean()).cpu()


class SFT(Learner[Demonstrations]):
    settings: SFTSettings
    base_losses: Tensor  # of each held-out row, before training and after it
    losses: Tensor

    def __init__(
        self,
        policy: Policy,
        rows: Sequence[Demonstration],
        held_out: Sequence[Demonstration],
        settings: SFTSettings,
        seed: int,
    ) -> None:
        super().__init__()
        self.policy, self.rows, self.held_out, self.settings = policy, rows, held_out, settings
        self.schedule = Epochs(len(rows), settings.epochs, settings.batch_size, seed)
        self.steps = self.schedule.steps
        self.register_buffer("base_losses", torch.zeros(len(held_out), dtype=torch.float64))

    def batches(self, step: Step) -> Iterator[Demonstrations]:
        if step.number == 1:
            self.base_losses.copy_(self._held_out_losses())
        yield Demonstrations.of([self.rows[row] for row in self.schedule.rows(step.number)], self.policy.device)

    def loss(self, batch: Demonstrations) -> dict[str, Tensor]:
        return {"loss": token_losses(self.policy, batch).mean()}

    def count(self, batch: Demonstrations) -> int:
        return int(batch.trained.sum())

    def finish(self, step: int) -> dict[str, float]:
        self.losses = self._held_out_losses()
        return {"loss": self.losses.mean().item(), "loss_base": self.base_losses.mean().item()}

    def held_out_gains(self) -> Gains:
        gains = self.base_losses.cpu() - self.losses
        return Gains(gains, gains.abs().mean().item())

    def _held_out_losses(self) -> Tensor:
        return row_losses(self.policy, self.held_out, self.settings.tokens_a_pass).double()


def as_demonstration(ids: list[int], trained: list[bool], **_: Any) -> Demonstration:
    return Demonstration(ids, trained)
