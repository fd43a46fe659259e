"""How far a reward model can be trusted."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab.evaluation.intervals import Resampling
from trimtab.methods.reward_modelling import Comparison, Comparisons, comparison_loss, hits
from trimtab.models.reward import RewardModel

BINS = 10


class Diagnosis(NamedTuple):
    metrics: dict[str, float]
    calibration: list[dict[str, float]]


def diagnose(model: RewardModel, data: Sequence[Comparison]) -> Diagnosis:
    batch = Comparisons(list(data))
    raw = model.read(batch.branches()).cpu()
    lengths = torch.tensor([float(len(branch.prefix) + len(branch.tail)) for branch in batch.branches()])
    (scores, best), (longer, _) = batch.table(raw), batch.table(lengths)
    right = hits(scores, best)
    bins = calibration(scores.softmax(1).amax(1), right)
    metrics = Resampling([row.shared for row in batch.rows]).share(right).as_metrics("accuracy") | {
        "longer_wins_accuracy": hits(longer, best).mean().item(),
        "ties": int(((scores == scores.amax(1, keepdim=True)).sum(1) > 1).sum()),
        "calibration_error": sum(b["rows"] * abs(b["confidence"] - b["accuracy"]) for b in bins) / len(right),
        "length_correlation": correlation(_within_rows(scores), _within_rows(longer)),
        "validation_loss": comparison_loss(scores, best).mean().item(),
        "validation_rows": len(right),
    }
    return Diagnosis(metrics, bins)


def calibration(confidence: Tensor, right: Tensor) -> list[dict[str, float]]:
    """For each band of confidence in the top response, how often that response was the best."""
    bands = (confidence * BINS).floor().clamp(max=BINS - 1)
    return [
        {"confidence": confidence[rows].mean().item(), "accuracy": right[rows].mean().item(), "rows": int(rows.sum())}
        for rows in (bands == band for band in bands.unique())
    ]


def correlation(first: Tensor, second: Tensor) -> float:
    """Pearson's, or 0 if either is constant."""
    return torch.corrcoef(torch.stack([first, second]))[0, 1].nan_to_num().item()


def _within_rows(table: Tensor) -> Tensor:
    """Each entry less its row's mean, since only differences between a prompt's responses matter."""
    present = table.isfinite()
    return (table - table.where(present, torch.nan).nanmean(1, keepdim=True))[present]
