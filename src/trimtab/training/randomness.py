"""Randomness is a function of the seed and the place where it is used, so a checkpoint need not hold any."""

import hashlib
from functools import lru_cache

import torch


def generator(*place: object) -> torch.Generator:
    digest = hashlib.sha256(repr(place).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


def shuffled(count: int, seed: int, start: int, stop: int) -> list[int]:
    """A slice of the endless order that visits each of `count` rows once an epoch."""
    return [int(_epoch(count, seed, place // count)[place % count]) for place in range(start, stop)]


@lru_cache(maxsize=2)
def _epoch(count: int, seed: int, epoch: int) -> torch.Tensor:
    return torch.randperm(count, generator=generator("epoch", seed, epoch))
