"""Supervised fine-tuning: the mean negative log-likelihood of the assistant's tokens.

Rows are packed without attending to each other, and what they start with in common is computed once.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from trimtab.config.core import SFTSettings
from trimtab.data.batching import INFERENCE_TOKENS, pad
from trimtab.data.content import Prompt
from trimtab.data.turns import Demonstration
from trimtab.distributed import ranks
from trimtab.models.policy import Policy, Trajectories
from trimtab.training.loop import Gains, Learner, Step
from trimtab.training.randomness import Epochs


def as_trajectories(rows: Sequence[Demonstration], device: torch.device) -> Trajectories:
    """A row's prompt is all that comes before its first trained token."""
    starts = [(row, row.trained.index(True)) for row in rows]
    tokens, mask = pad([row.ids[start:] for row, start in starts], device)
    trained, _ = pad([row.trained[start:] for row, start in starts], device)
    return Trajectories([Prompt("", row.ids[:start]) for row, start in starts], tokens, mask, sampled=trained.bool())


@torch.no_grad()
def row_losses(policy: Policy, rows: Sequence[Demonstration], budget: int = INFERENCE_TOKENS) -> Tensor:
    """Return each row's summed loss, over the mean count of trained tokens. Their mean is the loss in nats a token."""

    def compute(part: range) -> list[Tensor]:
        batch = as_trajectories([rows[row] for row in part], policy.device)
        return [-policy.taught_logprobs(batch).sum(1), batch.sampled.sum(1)]

    lengths = [len(row.ids) for row in rows]
    sums, counts = ranks.gathered(compute, policy.sizes_of(lengths), budget)
    return (sums / counts.double().mean()).cpu()


class SFT(Learner[Trajectories]):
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
        check_rows: Sequence[Demonstration] = (),
    ) -> None:
        super().__init__()
        self.policy, self.rows, self.held_out, self.settings = policy, rows, held_out, settings
        self.schedule = Epochs(len(rows), settings.epochs, settings.batch_size, seed)
        self.steps, self.passes, self.check_rows = self.schedule.steps, settings.epochs, check_rows
        self.register_buffer("base_losses", torch.zeros(len(held_out), dtype=torch.float64))

    def batches(self, step: Step) -> Iterator[Trajectories]:
        if step.number == 1:
            self.base_losses.copy_(self._held_out_losses())
        yield as_trajectories([self.rows[row] for row in self.schedule.rows(step.number)], self.policy.device)

    def loss(self, batch: Trajectories) -> dict[str, Tensor]:
        return {"loss": -self.policy.taught_logprobs(batch)}

    def weights(self, batch: Trajectories) -> Tensor:
        return batch.sampled

    def check_losses(self) -> Tensor:
        return (
            row_losses(self.policy, self.check_rows, self.settings.tokens_a_pass) if self.check_rows else torch.empty(0)
        )

    def finish(self, step: int) -> dict[str, float]:
        self.losses = self._held_out_losses()
        return {"loss": self.losses.mean().item(), "loss_base": self.base_losses.mean().item()}

    def held_out_metrics(self, rows: Sequence[int]) -> dict[str, float]:
        tokens = self._held_out_tokens
        scale = tokens.mean() / tokens[list(rows)].mean()  # see `row_losses`
        losses = {"loss": self.losses, "loss_base": self.base_losses.cpu()}
        return {name: (scale * each[list(rows)].mean()).item() for name, each in losses.items()}

    def held_out_gains(self) -> Gains:
        gains = self.base_losses.cpu() - self.losses
        return Gains(gains, -self.losses, gains.abs().mean().item())

    @cached_property
    def _held_out_tokens(self) -> Tensor:
        return torch.tensor([sum(row.trained) for row in self.held_out], dtype=torch.float64)

    def _held_out_losses(self) -> Tensor:
        return row_losses(self.policy, self.held_out, self.settings.tokens_a_pass).double()
