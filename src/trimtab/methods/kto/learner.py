"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024): learn from single responses that are marked good or bad.

The two labels are weighted so that they count equally, however rare one of them is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from trimtab.methods.base import Task
from trimtab.methods.preference import PreferenceSettings
from trimtab.methods.preference.learner import PreferenceLearner, WithReference
from trimtab.methods.reward_modelling import Comparison
from trimtab.training.loop import Step


@dataclass(frozen=True)
class WithBaseline(WithReference):
    kl: Tensor  # [rows], all the same: the whole batch's estimate of the KL from the reference


def prospect_loss(log_ratio: Tensor, good: Tensor, kl: Tensor, beta: float) -> Tensor:
    """A good response should gain more than the KL, and a bad one less: [rows]."""
    return 1 - torch.sigmoid(beta * torch.where(good, log_ratio - kl, kl - log_ratio))


class KTO(PreferenceLearner):
    mismatched_reference_logp: Tensor  # one for each row of each step

    def __init__(self, task: Task, settings: PreferenceSettings) -> None:
        super().__init__(task, settings)
        good_share = fmean(bool(row.best) for row in self.rows)
        self.good_weight, self.bad_weight = 0.5 / good_share, 0.5 / (1 - good_share)
        self.register_buffer("mismatched_reference_logp", torch.zeros(self.schedule.length, dtype=torch.float64))

    def prepare(self, part: int) -> None:
        super().prepare(part)
        if steps := torch.arange(1, self.steps + 1).tensor_split(self.preparations)[part].tolist():
            logp = self.read(pair for step in steps for pair in self._mismatched(step))[:, 0]
            self._mismatched_reference(steps[0], len(logp)).copy_(logp)

    def batches(self, step: Step) -> Iterator[WithBaseline]:
        batch = self.batch_of(step)
        reference_logp = self._mismatched_reference(step.number, len(batch.rows))
        kl = (self.read(self._mismatched(step.number))[:, 0] - reference_logp).mean().clamp(min=0)
        step.log(mismatched_kl=kl)
        yield WithBaseline(batch.rows, batch.reference_logp, kl.expand(len(batch.rows)))

    def loss(self, batch: WithBaseline) -> dict[str, Tensor]:
        log_ratio, beta = self.log_ratios(batch)[:, 0], self.settings.beta
        good = _labels(batch.rows).to(log_ratio.device)
        weights = torch.where(good, self.good_weight, self.bad_weight)
        return {
            "loss": weights * prospect_loss(log_ratio, good, batch.kl.to(log_ratio), beta),
            "margin": 2 * beta * weights * torch.where(good, log_ratio, -log_ratio),
        }

    def row_losses(self, log_ratios: Tensor, rows: Sequence[Comparison]) -> Tensor:
        good = _labels(rows)
        losses = prospect_loss(log_ratios[:, 0], good, torch.zeros(()), self.settings.beta)
        return torch.where(good, self.good_weight, self.bad_weight) * losses

    @staticmethod
    def accuracy(log_ratios: Tensor, rows: Sequence[Comparison]) -> Tensor:
        """The accuracy is the chance that a good response has a higher reward than a bad one, a tie being half.

        Each row gets its influence on that chance (DeLong et al. 1988), so that intervals over rows are right.
        """
        good, rewards = _labels(rows), log_ratios[:, 0].double()
        if good.all() or not good.any():
            return ((torch.where(good, rewards, -rewards)).sign() + 1) / 2  # there is only the reference to beat
        ordered = torch.where(good, _share_below(rewards, rewards[~good]), 1 - _share_below(rewards, rewards[good]))
        chance, good_share = ordered[good].mean(), good.double().mean()
        return chance + (ordered - chance) / torch.where(good, good_share, 1 - good_share)

    def _mismatched_reference(self, first_step: int, rows: int) -> Tensor:
        return self.mismatched_reference_logp.narrow(0, (first_step - 1) * self.settings.batch_size, rows)

    def _mismatched(self, step: int) -> list[Comparison]:
        """Pair each prompt of a step with the next row's response."""
        rows, codec = [self.rows[row] for row in self.schedule.rows(step)], self.policy.codec
        return [
            Comparison(
                codec.keep_end(row.shared, codec.context - len(other.tails[0])), other.tails, [], trained=other.trained
            )
            for row, other in zip(rows, rows[1:] + rows[:1], strict=True)
        ]


def _labels(rows: Sequence[Comparison]) -> Tensor:
    return torch.tensor([bool(row.best) for row in rows])


def _share_below(values: Tensor, others: Tensor) -> Tensor:
    ordered = others.sort().values
    return (torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)).double() / (
        2 * len(others)
    )
