"""Sample a model on given prompts, and measure its responses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab.data.content import Prompt
from trimtab.evaluation.intervals import Estimate, Resampling
from trimtab.methods.rollouts import Environment, Rollouts
from trimtab.models.policy import Policy
from trimtab.scorers.scoring import Feature, repetition


class Measured(NamedTuple):
    rollouts: Rollouts
    columns: dict[str, Tensor]  # each [rows], in float64

    def estimates(self, resampling: Resampling) -> dict[str, Estimate]:
        means = {
            name: resampling.mean(values) if name == "kl" else estimate_mean(values, resampling)
            for name, values in self.columns.items()
        }
        return means | {f"distinct_{n}": resampling.of(distinct(self.rollouts.texts, n)) for n in (1, 2, 3)}


@dataclass(frozen=True)
class Evaluator:
    environment: Environment
    features: Sequence[Feature] = ()  # the judge and the constraints

    def measure(self, policy: Policy, prompts: Sequence[Prompt], rng: torch.Generator) -> Measured:
        rollouts = self.environment.roll_out(policy, prompts, rng)
        scores = reward_columns(rollouts) if self.environment.reward else {}
        return measured(rollouts, scores | {feature.name: feature.of(rollouts) for feature in self.features})


def reward_columns(rollouts: Rollouts) -> dict[str, Tensor]:
    return {"reward": rollouts.rewards} | rollouts.reward_columns()


def measured(rollouts: Rollouts, scores: dict[str, Tensor]) -> Measured:
    """Add the measurements that need no scorer."""
    columns = scores | {
        "kl": rollouts.kl.sum(1),
        "length": rollouts.mask.sum(1),
        "finished": rollouts.finished,
        "repetition": torch.tensor([repetition(text) for text in rollouts.texts]),
    }
    return Measured(rollouts, {name: values.double().cpu() for name, values in columns.items()})


def wins(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return 1 where ours is higher, 0 where it is lower, and 0.5 for a tie."""
    return ((ours - theirs).sign() + 1) / 2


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
    is_binary = ((values == 0) | (values == 1)).all()
    return resampling.share(values) if is_binary else resampling.mean(values)
