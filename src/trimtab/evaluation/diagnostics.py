"""Measure a reward model on held-out comparisons: its accuracy, calibration and length bias."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab.evaluation.intervals import PROMPTS_FOR_A_LEAD, Resampling, clustered_mean
from trimtab.methods.reward_modelling import Comparison, Comparisons, comparison_loss, hits
from trimtab.models.reward import RewardModel

BINS = 10


class Diagnosis(NamedTuple):
    metrics: dict[str, float]
    calibration: list[dict[str, float]]


def diagnose(model: RewardModel, data: Sequence[Comparison], keys: Sequence[int]) -> Diagnosis:
    """`keys` are those of the rows' conversations. Feedback is measured in pairs of a good response and a bad one."""
    batch = Comparisons(list(data))
    raw, groups = model.read(batch.branches()).cpu(), torch.tensor(keys)
    lengths = torch.tensor([float(len(tail)) for row in batch.rows for tail in row.tails])
    if any(row.tails[1:] for row in batch.rows):
        (scores, best), (longer, _) = batch.table(raw), batch.table(lengths)
    elif len(pairs := _pairs(torch.tensor([bool(row.best) for row in batch.rows]))):
        scores, longer, best = raw[pairs], lengths[pairs], torch.tensor([True, False]).expand(len(pairs), 2)
        groups = min(groups[pairs].T, key=lambda side: len(side.unique()))  # the rarer label's rows come again
    else:
        return Diagnosis({"validation_rows": 0}, [])
    correct = hits(scores, best)
    bins = calibration(scores.softmax(1).amax(1), correct)
    metrics = Resampling(groups.tolist()).share(correct).as_metrics("accuracy") | {
        "longer_wins_accuracy": hits(longer, best).mean().item(),
        "ties": int(((scores == scores.amax(1, keepdim=True)).sum(1) > 1).sum()),
        "calibration_error": sum(b["rows"] * abs(b["confidence"] - b["accuracy"]) for b in bins) / len(correct),
        "length_correlation": correlation(_centred_by_row(scores), _centred_by_row(longer)),
        "validation_loss": comparison_loss(scores, best).mean().item(),
        "validation_rows": len(correct),
    }
    return Diagnosis(metrics | pair_accuracies(scores, best, longer, groups), bins)


def pair_accuracies(scores: Tensor, best: Tensor, lengths: Tensor, groups: Tensor) -> dict[str, float]:
    """Return how often a best response outscores another: on all pairs, and with length held equal.

    For the second, pairs whose best is longer weigh as much in all as those whose best is shorter. A model that goes
    by length alone then gets one half, however well length predicts the labels.
    """
    rows, winners, losers = (best[:, :, None] & (~best & scores.isfinite())[:, None, :]).nonzero().T
    wins = (scores[rows, winners] - scores[rows, losers]).sign().double() / 2  # above one half
    kinds = (lengths[rows, winners] - lengths[rows, losers]).sign().long() + 1  # shorter, equal or longer
    shorter, _, longer = kinds.bincount(minlength=3).tolist()
    matched = min(shorter, longer)
    balanced = wins.new_tensor([matched / max(1, shorter), 1, matched / max(1, longer)])[kinds]

    metrics: dict[str, float] = {}
    for name, weights in {"pair_accuracy": torch.ones_like(wins), "accuracy_at_equal_length": balanced}.items():
        weights, gains, owners = (each[weights > 0] for each in (weights, wins, groups[rows]))
        if len(owners.unique()) >= PROMPTS_FOR_A_LEAD:
            metrics |= clustered_mean(0.5 + gains * weights / weights.mean(), owners, error=0.025).as_metrics(name)
    return metrics


def _pairs(good: Tensor) -> Tensor:
    """Return the indexes of a good row and of a bad one, so that every row is in a pair: [pairs, 2]."""
    sides = [side.nonzero().flatten() for side in (good, ~good)]
    if not all(map(len, sides)):
        return torch.empty(0, 2)
    return torch.stack([side[torch.arange(max(map(len, sides))) % len(side)] for side in sides], 1)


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
