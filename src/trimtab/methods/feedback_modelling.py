"""Fit a reward model to single responses that are marked good or bad. Its score is the log-odds of good."""

from collections.abc import Sequence
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from trimtab.config.core import RewardSettings
from trimtab.methods.reward_modelling import Comparison, Comparisons, RewardModelling
from trimtab.models.reward import RewardModel


class FeedbackModelling(RewardModelling):
    def __init__(self, model: RewardModel, data: Sequence[Comparison], settings: RewardSettings) -> None:
        super().__init__(model, data, settings)
        self.good_share = fmean(bool(row.best) for row in data)

    def loss(self, batch: Comparisons) -> dict[str, Tensor]:
        scores = self.model(batch.branches())
        good = torch.tensor([bool(row.best) for row in batch.rows], device=scores.device)
        weights = 0.5 / torch.where(good, self.good_share, 1 - self.good_share)  # the labels count equally
        signed = torch.where(good, scores, -scores)
        return {"loss": -weights * F.logsigmoid(signed), "train_accuracy": weights * (signed > 0)}
