"""Direct preference optimisation (Rafailov et al. 2023).

The implicit reward of a response is beta * (log pi - log reference). The loss is the reward model's, with that as the
score, so best-of-k and ties work as well as pairs.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trimtab.data.batching import pad
from trimtab.methods.preference.learner import PreferenceLearner, WithReference
from trimtab.methods.reward_modelling import Comparison, comparison_loss, hits
from trimtab.training.loop import Step


def score_table(rewards: Tensor, rows: Sequence[Comparison]) -> tuple[Tensor, Tensor]:
    """Return the rewards with -inf where a row has no response, and the mask of the best responses."""
    best, present = pad([[index in row.best for index in range(len(row.tails))] for row in rows], rewards.device)
    return rewards[:, : present.shape[1]].masked_fill(~present, -torch.inf), best.bool()


class DPO(PreferenceLearner):
    def batches(self, step: Step) -> Iterator[WithReference]:
        yield self.batch_of(step)

    def loss(self, batch: WithReference) -> dict[str, Tensor]:
        rewards, best = score_table(self.settings.beta * self.log_ratios(batch), batch.rows)
        chosen, rejected = (rewards.where(side, 0).sum(1) / side.sum(1) for side in (best, ~best & rewards.isfinite()))
        terms = {"loss": comparison_loss(rewards, best), "train_accuracy": hits(rewards, best)}
        # Both sides can fall while the margin grows.
        return terms | {"margin": chosen - rejected, "chosen_reward": chosen}

    def row_losses(self, log_ratios: Tensor, rows: Sequence[Comparison]) -> Tensor:
        return comparison_loss(*score_table(self.settings.beta * log_ratios, rows))

    @staticmethod
    def accuracy(log_ratios: Tensor, rows: Sequence[Comparison]) -> Tensor:
        return hits(*score_table(log_ratios, rows))
