"""Sample a model on given prompts, and measure its responses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab.data.content import Prompt
from trimtab.evaluation.intervals import Estimate, Resampling
from trimtab.models.policy import Policy
from trimtab.rollouts.source import Rollouts, RolloutSource
from trimtab.sampling.sampler import Samples
from trimtab.scorers.scoring import Feature, repetition, score_or_nan, without_stand_ins


class Measured(NamedTuple):
    rollouts: Rollouts
    columns: dict[str, Tensor]  # each [rows], in float64, with NaN where a scorer does not apply

    def estimates(self, resampling: Resampling) -> dict[str, Estimate]:
        means = {
            name: resampling.mean(values) if name == "kl" else estimate_mean(values, resampling)
            for name, values in self.columns.items()
        }
        return means | {f"distinct_{n}": resampling.of(distinct(self.rollouts.texts, n)) for n in (1, 2, 3)}


@dataclass(frozen=True)
class Evaluator:
    source: RolloutSource
    features: Sequence[Feature] = ()  # the judge and the constraints

    def measure(self, policy: Policy, prompts: Sequence[Prompt], rng: torch.Generator) -> Measured:
        rollouts = self.source.roll_out(policy, prompts, rng)
        scores = reward_columns(rollouts) if self.source.reward else {}
        return measured(rollouts, scores | {each.name: feature_column(each, rollouts) for each in self.features})


def feature_column(feature: Feature, samples: Samples) -> Tensor:
    """Return NaN for a response without a score, since a stand-in would pass for evidence. If none has one, 0."""
    scores = score_or_nan(feature.scorer, samples)
    return feature.of_scores(scores.nan_to_num() if scores.isnan().all() else scores)


def reward_columns(rollouts: Rollouts) -> dict[str, Tensor]:
    """Return the reward and what it was made of, without the stand-ins that training uses for missing scores."""
    rewards, columns = rollouts.rewards, rollouts.reward_columns()
    if "reward_raw" in columns:  # else no response has a score
        rewards = without_stand_ins(rewards, rollouts.reward_details)
    return {"reward": rewards} | columns


def measured(rollouts: Rollouts, scores: dict[str, Tensor]) -> Measured:
    """Add the measurements that need no scorer."""
    columns = scores | {
        "kl": rollouts.kl.sum(1),
        "length": rollouts.sampled.sum(1),
        "finished": rollouts.finished,
        "repetition": torch.tensor([repetition(text) for text in rollouts.texts]),
    }
    return Measured(rollouts, {name: values.double().cpu() for name, values in columns.items()})


def wins(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return 1 where ours is higher, 0 where it is lower, 0.5 for a tie, and NaN where either has no score."""
    lead = ours - theirs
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
