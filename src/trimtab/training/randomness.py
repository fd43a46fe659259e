"""Derive each random generator from the seed and its purpose, so that checkpoints need no RNG state."""

import hashlib
from functools import lru_cache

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
