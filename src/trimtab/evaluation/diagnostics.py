"""Measure a reward model on held-out comparisons: its accuracy, calibration and length bias."""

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
    correct = hits(scores, best)
    bins = calibration(scores.softmax(1).amax(1), correct)
    metrics = Resampling([row.shared for row in batch.rows]).share(correct).as_metrics("accuracy") | {
        "longer_wins_accuracy": hits(longer, best).mean().item(),
        "ties": int(((scores == scores.amax(1, keepdim=True)).sum(1) > 1).sum()),
        "calibration_error": sum(b["rows"] * abs(b["confidence"] - b["accuracy"]) for b in bins) / len(correct),
        "length_correlation": correlation(_centred_by_row(scores), _centred_by_row(longer)),
        "validation_loss": comparison_loss(scores, best).mean().item(),
        "validation_rows": len(correct),
    }
    return Diagnosis(metrics, bins)


def calibration(confidence: Tensor, correct: Tensor) -> list[dict[str, float]]:
    """Bin the rows by the model's confidence in its top response, and return the accuracy in each bin."""
    bands = (confidence * BINS).floor().clamp(max=BINS - 1)
    return [
        {"confidence": confidence[rows].mean().item(), "accuracy": correct[rows].mean().item(), "rows": int(rows.sum())}
        for rows in (bands == band for band in bands.unique())
    ]


def correlation(first: Tensor, second: Tensor) -> float:
    """Return Pearson's correlation, or 0 if either input is constant."""
    return torch.corrcoef(torch.stack([first, second]))[0, 1].nan_to_num().item()


def _centred_by_row(table: Tensor) -> Tensor:
    """Subtract each row's mean, since only the differences between one prompt's responses matter."""
    present = table.isfinite()
    return (table - table.where(present, torch.nan).nanmean(1, keepdim=True))[present]
