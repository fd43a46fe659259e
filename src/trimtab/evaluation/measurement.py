"""Measure a model's responses, and whether it has improved on the model that it started from."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trimtab.evaluation.intervals import PROMPTS_FOR_A_LEAD, Estimate, Resampling
from trimtab.rollouts.source import Rollouts
from trimtab.scorers.scoring import repetition

Columns = dict[str, Tensor]  # each [rows], in float64, with NaN where a scorer does not apply

LEAST_MOVE = 1e-3  # in nats; a model that has moved less is still its start, however consistent the change


def measurements(rollouts: Rollouts) -> Columns:
    """Return the scores, and all that needs no scorer."""
    columns = (
        rollouts.scores
        | rollouts.counts()
        | {
            "kl": rollouts.kl.sum(1),
            "length": rollouts.sampled.sum(1),
            "finished": rollouts.finished,
            "repetition": torch.tensor([repetition(text) for text in rollouts.texts]),
        }
    )
    return {name: values.double().cpu() for name, values in columns.items()}


def measured(columns: Columns) -> Columns:
    """Leave out any measure that has no score at all. It is missing, and not 0."""
    return {name: values for name, values in columns.items() if not values.isnan().all()}


def comparable(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Give an unscored response the lowest score of either model, if its rival has a score.

    Leaving such pairs out would hide a model's worst responses. Where neither has a score, both stay NaN.
    """
    both = torch.stack([ours, theirs])
    is_lone = both.isnan() & ~both.flip(0).isnan()
    ours, theirs = both.masked_fill(is_lone, both.nan_to_num(math.inf).min())
    return ours, theirs


def estimates(columns: Columns, texts: Sequence[str], resampling: Resampling) -> dict[str, Estimate]:
    means = {name: estimate_mean(values, resampling) for name, values in measured(columns).items() if name != "kl"}
    return means | {f"distinct_{n}": resampling.of(distinct(texts, n)) for n in (1, 2, 3)}


def wins(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return 1 where ours is higher, 0 where it is lower, 0.5 for a tie, and NaN where neither has a score."""
    lead = torch.sub(*comparable(ours, theirs))
    return ((lead.sign() + 1) / 2).masked_fill(lead.isnan(), math.nan)


def distinct(texts: Sequence[str], n: int) -> Callable[[Tensor], float]:
    """Return a function from a mask over `texts` to their distinct-n: the share of word n-grams that are unique."""
    numbers: dict[tuple[str, ...], int] = {}
    owners, grams = [], []
    for row, words in enumerate(text.lower().split() for text in texts):
        for start in range(len(words) - n + 1):
            owners.append(row)
            grams.append(numbers.setdefault(tuple(words[start : start + n]), len(numbers)))
    owner, gram = (torch.tensor(values, dtype=torch.long) for values in (owners, grams))

    def share(rows: Tensor) -> float:
        picked = gram[rows[owner]]
        return len(picked.unique()) / max(1, len(picked))

    return share


def estimate_mean(values: Tensor, resampling: Resampling) -> Estimate:
    is_binary = ((values == 0) | (values == 1) | values.isnan()).all()
    return resampling.share(values) if is_binary else resampling.mean(values)


def closeness(features: Tensor, targets: Tensor) -> Tensor:
    """Return one value a row, whose mean is minus the distance from the features' means to their targets."""
    gaps = features - targets
    return -(gaps * torch.ones_like(targets).copysign(gaps.mean(0))).sum(1)


def improvement(gains: Tensor, prompts: Sequence[object], moved: float, held_out: bool = True) -> dict[str, float]:
    """Return the metrics for each row's gain over the start. `learned` is left out where the rows cannot tell."""
    if gains.isnan().all():
        return {}
    mean = Resampling(prompts).mean(gains)
    learned = mean.low > 0 and moved > LEAST_MOVE
    is_evidence = held_out and len(gains) >= PROMPTS_FOR_A_LEAD
    verdict = {"learned": learned} if is_evidence or moved <= LEAST_MOVE else {}
    return mean.as_metrics("improvement") | {"moved": moved} | verdict


def by_source(sources: Sequence[str]) -> dict[str, list[int]]:
    """Return each source's rows, under the prefix of its metrics. A role's only source has no name, and no entry."""
    rows = defaultdict(list)
    for row, name in enumerate(sources):
        if name:
            rows[f"source/{name}"].append(row)
    return rows
