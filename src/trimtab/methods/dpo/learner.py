"""Direct preference optimisation (Rafailov et al. 2023).

The implicit reward of a response is beta * (log pi - log reference). The loss is the reward model's, with that as the
score, so best-of-k and ties work as well as pairs. Tülu 3 divides the reward by the length. APO-zero
(D'Oosterlinck et al. 2024) moves each side from the reference, and not only from the other.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trimtab.data.batching import pad
from trimtab.methods.dpo import DPOSettings
from trimtab.methods.preference.learner import PreferenceLearner, WithReference, response_logprobs
from trimtab.methods.reward_modelling import Comparison, comparison_loss, hits
from trimtab.training.loop import Step


def score_table(rewards: Tensor, rows: Sequence[Comparison]) -> tuple[Tensor, Tensor]:
    """Return the rewards with -inf where a row has no response, and the mask of the best responses."""
    best, present = pad([[index in row.best for index in range(len(row.tails))] for row in rows], rewards.device)
    return rewards[:, : present.shape[1]].masked_fill(~present, -torch.inf), best.bool()


def apo_zero_loss(rewards: Tensor, best: Tensor) -> Tensor:
    """Return 1 - sigmoid(reward) for the best responses, plus sigmoid(reward) for the others: [rows]."""
    chosen, rejected = side_means(rewards.sigmoid(), rewards.isfinite(), best)
    return 1 - chosen + rejected


def side_means(values: Tensor, present: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean over each row's best responses, and over its others."""
    chosen, rejected = (values.where(side, 0).sum(1) / side.sum(1).clamp(min=1) for side in (best, present & ~best))
    return chosen, rejected


def response_lengths(row: Comparison) -> list[int]:
    return list(map(sum, row.trained) if row.trained else map(len, row.tails))


def whole_responses(row: Comparison) -> Comparison:
    """Give each response the tokens that they all start with, which cancel only in DPO's own loss."""
    start = len(row.shared) - row.common
    trained = row.trained and [[True] * row.common + each for each in row.trained]
    return Comparison(row.shared[:start], [row.shared[start:] + tail for tail in row.tails], row.best, 0, trained)


@dataclass(frozen=True)
class Pairs(WithReference):
    sft_scale: Tensor  # [rows], the same in each: the batch's rows over its best responses' tokens


class DPO(PreferenceLearner):
    settings: DPOSettings

    def as_read(self, row: Comparison) -> Comparison:
        return row if self.settings.loss == "sigmoid" and not self.settings.sft_weight else whole_responses(row)

    def batches(self, step: Step) -> Iterator[WithReference]:
        batch = self.batch_of(step)
        tokens = sum(response_lengths(row)[index] for row in batch.rows for index in row.best)
        yield Pairs(**vars(batch), sft_scale=torch.full([len(batch.rows)], len(batch.rows) / tokens))

    def loss(self, batch: WithReference) -> dict[str, Tensor]:
        logp = response_logprobs(self.policy, batch.rows, self.width)
        rewards, best = self._rewards(logp - batch.reference_logp.to(logp), batch.rows)
        chosen, rejected = side_means(rewards, rewards.isfinite(), best)
        terms = {"loss": self._losses(rewards, best), "train_accuracy": hits(rewards, best)}
        if self.settings.sft_weight:
            assert isinstance(batch, Pairs)
            terms["sft_loss"] = -logp[:, : best.shape[1]].where(best, 0).sum(1) * batch.sft_scale.to(logp)
            terms["loss"] = terms["loss"] + self.settings.sft_weight * terms["sft_loss"]
        # Both sides can fall while the margin grows.
        return terms | {"margin": chosen - rejected, "chosen_reward": chosen}

    def row_losses(self, log_ratios: Tensor, rows: Sequence[Comparison]) -> Tensor:
        return self._losses(*self._rewards(log_ratios, rows))

    def _losses(self, rewards: Tensor, best: Tensor) -> Tensor:
        return (apo_zero_loss if self.settings.loss == "apo_zero" else comparison_loss)(rewards, best)

    def _rewards(self, log_ratios: Tensor, rows: Sequence[Comparison]) -> tuple[Tensor, Tensor]:
        if self.settings.loss == "sigmoid_norm":
            lengths, _ = pad(list(map(response_lengths, rows)), log_ratios.device, value=1)
            log_ratios = log_ratios[:, : lengths.shape[1]] / lengths.clamp(min=1)
        return score_table(self.settings.beta * log_ratios, rows)

    @staticmethod
    def accuracy(log_ratios: Tensor, rows: Sequence[Comparison]) -> Tensor:
        return hits(*score_table(log_ratios, rows))
