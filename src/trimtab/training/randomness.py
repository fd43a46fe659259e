"""Derive each random generator from the seed and its purpose, so that checkpoints need no RNG state."""

import hashlib
import math
from functools import lru_cache
from typing import NamedTuple

import torch


def generator(*keys: object) -> torch.Generator:
    digest = hashlib.sha256(repr(keys).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


def shuffled(count: int, seed: int, start: int, stop: int) -> list[int]:
    """Return positions `start` to `stop` of the data order, which reshuffles the `count` rows in each epoch."""
    return [int(_epoch(count, seed, index // count)[index % count]) for index in range(start, stop)]


@lru_cache(maxsize=2)
def _epoch(count: int, seed: int, epoch: int) -> torch.Tensor:
    return torch.randperm(count, generator=generator("epoch", seed, epoch))


class Epochs(NamedTuple):
    """The rows that each step of training takes from a data set. Every epoch has an order of its own."""

    size: int
    epochs: float
    batch_size: int
    seed: int

    @property
    def length(self) -> int:
        return math.ceil(self.epochs * self.size)

    @property
    def steps(self) -> int:
        return math.ceil(self.length / self.batch_size)

    def rows(self, step: int) -> list[int]:
        return shuffled(self.size, self.seed, (step - 1) * self.batch_size, min(step * self.batch_size, self.length))

    def visited(self) -> list[int]:
        return sorted(shuffled(self.size, self.seed, 0, min(self.size, self.length)))
