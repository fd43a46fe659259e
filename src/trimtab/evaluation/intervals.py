"""Confidence intervals that resample prompts, since responses to one prompt resemble each other.

Each round takes half of the prompts, without replacement. For a mean, the rounds then spread by exactly its
standard error. A bootstrap would repeat texts, which drags every measure of diversity down.
"""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab.training.randomness import generator

ROUNDS = 400
FEWEST_PROMPTS = 5  # with fewer, responses are resampled, and the interval holds for those prompts only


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
        """`prompts` has one entry a row."""
        numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(map(repr, prompts)))}
        by_prompt = len(numbers) >= FEWEST_PROMPTS
        groups = [numbers[repr(prompt)] for prompt in prompts] if by_prompt else list(range(len(prompts)))
        count = max(groups) + 1
        half = max(1, count // 2)
        ranks = torch.rand(ROUNDS, count, generator=generator("resampling")).argsort(1)
        self.rounds = (ranks < half)[:, groups]  # [rounds, rows]
        self.z = NormalDist().inv_cdf((1 + confidence) / 2)
        self.width = _student(self.z, max(1, count - 1)) * (half / max(1, count - half)) ** 0.5

    def of(self, statistic: Callable[[Tensor], float]) -> Estimate:
        """`statistic` takes a mask of the rows that count."""
        value = statistic(torch.ones_like(self.rounds[0]))
        margin = self.width * torch.tensor([statistic(rows) for rows in self.rounds]).std().item()
        return Estimate(value, value - margin, value + margin)

    def mean(self, values: Tensor) -> Estimate:
        values = values.double().cpu()
        return self.of(lambda rows: values[rows].mean().item())

    def share(self, values: Tensor) -> Estimate:
        """At least as wide as Wilson's interval, which stays honest when all the rows agree."""
        share, low, high = self.mean(values)
        pull = self.z**2 / len(values)
        centre = (share + pull / 2) / (1 + pull)
        margin = (pull * share * (1 - share) + pull**2 / 4) ** 0.5 / (1 + pull)
        return Estimate(share, max(0.0, min(low, centre - margin)), min(1.0, max(high, centre + margin)))


def _student(z: float, freedom: int) -> float:
    """The quantile of Student's t that matches a normal one, by Fisher's expansion."""
    terms = ((z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return z + sum(term / freedom**power for power, term in enumerate(terms, start=1))
