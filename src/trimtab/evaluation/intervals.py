"""Confidence intervals that resample whole prompts, since responses to one prompt are correlated.

Each round takes half of the prompts, without replacement. The standard deviation of a mean over such rounds equals
its standard error. A bootstrap would duplicate texts, which biases every diversity metric downward.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab.training.randomness import generator

ROUNDS = 400
PROMPTS_FOR_A_LEAD = 7  # with fewer, an equal model wins on all of them more than once in a hundred
MIN_PROMPTS = 5  # with fewer, responses are resampled, and the interval holds for those prompts only


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def as_metrics(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def __str__(self) -> str:
        return f"{self.value:+.3g} ({self.low:+.3g} to {self.high:+.3g})"


class Resampling:
    def __init__(self, prompts: Sequence[object], confidence: float = 0.95) -> None:
        """`prompts` holds each row's prompt. Rows with equal prompts are resampled together."""
        self.prompts, self.confidence = prompts, confidence
        numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(map(repr, prompts)))}
        by_prompt = len(numbers) >= MIN_PROMPTS
        groups = [numbers[repr(prompt)] for prompt in prompts] if by_prompt else list(range(len(prompts)))
        count = max(groups) + 1
        half = max(1, count // 2)
        ranks = torch.rand(ROUNDS, count, generator=generator("resampling")).argsort(1)
        self.rounds = (ranks < half)[:, groups]  # [rounds, rows]
        self.z = NormalDist().inv_cdf((1 + confidence) / 2)
        self.width = student(self.z, max(1, count - 1)) * (half / max(1, count - half)) ** 0.5

    def of(self, statistic: Callable[[Tensor], float]) -> Estimate:
        """Return a statistic with its interval. `statistic` takes a boolean mask of the rows to use."""
        value = statistic(torch.ones_like(self.rounds[0]))
        margin = self.width * torch.tensor([statistic(rows) for rows in self.rounds]).std().item()
        return Estimate(value, value - margin, value + margin)

    def mean(self, values: Tensor) -> Estimate:
        """Estimate a mean. A row that is NaN has no score, and counts as if it had not been sampled."""
        values = values.double().cpu()
        scored = ~values.isnan()
        if scored.any() and not scored.all():
            return Resampling(list(compress(self.prompts, scored)), self.confidence).mean(values[scored])
        return self.of(lambda rows: values[rows].mean().item())

    def share(self, values: Tensor) -> Estimate:
        """Estimate a proportion. The interval includes Wilson's, so it has width even when all the rows agree."""
        share, low, high = self.mean(values)
        shrinkage = self.z**2 / int((~values.isnan()).sum())
        centre = (share + shrinkage / 2) / (1 + shrinkage)
        margin = (shrinkage * share * (1 - share) + shrinkage**2 / 4) ** 0.5 / (1 + shrinkage)
        return Estimate(share, max(0.0, min(low, centre - margin)), min(1.0, max(high, centre + margin)))


def clustered_mean(values: Tensor, groups: Tensor, error: float) -> Estimate:
    """Return the mean of rows that are independent between groups. Each bound is wrong with the chance `error`.

    Student's interval is too short on the side of a long tail, so that side gets Johnson's (1978) term for skew.
    """
    mean = values.mean().item()
    names, members = groups.unique(return_inverse=True)
    if (count := len(names)) < 2:
        raise ValueError("An interval needs at least two groups.")
    terms = values.new_zeros(count).index_add(0, members, values - mean) / len(values)
    variance = terms.square().sum().item()
    z, standard_error = NormalDist().inv_cdf(1 - error), (variance * count / (count - 1)) ** 0.5
    skew = (2 * z**2 + 1) / 6 * (terms / variance**0.5).pow(3).sum().item() if variance else 0.0
    t = student(z, count - 1)
    return Estimate(mean, mean - standard_error * (t - min(skew, 0)), mean + standard_error * (t + max(skew, 0)))


def student(z: float, degrees: int) -> float:
    """Convert a normal quantile to that of Student's t, by Fisher's expansion."""
    terms = ((z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return z + sum(term / degrees**power for power, term in enumerate(terms, start=1))
