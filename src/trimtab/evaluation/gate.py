"""The tests that a challenger must pass to become the champion."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from trimtab.evaluation.intervals import Estimate, Resampling


def broken_limit(name: str, metrics: Mapping[str, float], low: float | None, high: float | None) -> str | None:
    if name not in metrics:
        return f"promote.limits names {name}, which this run did not measure."
    if low is not None and not metrics[name] >= low:
        return f"{name} is {metrics[name]:.4g}, below its limit of {low:g}."
    if high is not None and not metrics[name] <= high:
        return f"{name} is {metrics[name]:.4g}, above its limit of {high:g}."
    return None


def lead_in_score(challenger: Tensor, champion: Tensor, prompts: Sequence[object]) -> Estimate:
    """Return the challenger's mean score minus the champion's. Both are [rows], paired by prompt."""
    return Resampling(prompts).mean(challenger - champion)


def lead_in_distance(challenger: Tensor, champion: Tensor, targets: Tensor, prompts: Sequence[object]) -> Estimate:
    """Return how much closer the challenger's feature means are to `targets`. Features are [rows, constraints]."""

    def distance(features: Tensor) -> float:
        return (features.mean(0) - targets).abs().sum().item()

    return Resampling(prompts).of(lambda rows: distance(champion[rows]) - distance(challenger[rows]))


def is_beyond_noise(lead: Estimate) -> bool:
    return lead.low > 0
