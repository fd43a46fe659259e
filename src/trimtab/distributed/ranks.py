"""Data parallelism over the ranks that torchrun starts. Every function also works in a single process.

All ranks run the same code on the same global batch. They split only the expensive parts (sampling, forward passes,
scoring and the backward pass) and all-gather the results. Whitening, KL control and every metric are therefore
computed over the global batch, and a method needs no distributed code.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from trimtab.data.batching import Sizes, split_by_budget

T = TypeVar("T")

# These are not read from torch.distributed, so that trimtab never joins a process group that the user created.
world_size, rank = 1, 0


@contextmanager
def process_group() -> Iterator[None]:
    global world_size, rank
    if cuda := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # The timeout is long because ranks wait for each other's downloads and uploads.
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=timedelta(hours=2))
    world_size, rank = dist.get_world_size(), dist.get_rank()
    try:
        yield
    finally:
        world_size, rank = 1, 0
    dist.destroy_process_group()  # skipped after an exception, since NCCL would hang waiting for the other ranks


def is_rank_zero() -> bool:
    return rank == 0


def all_gather(value: T) -> list[T]:
    values: list[Any] = [value] * world_size
    if world_size > 1:
        dist.all_gather_object(values, value)
    return values


def barrier() -> None:
    all_gather(None)


def on_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 only, and return its result on every rank."""
    return cast(T, all_gather(work() if is_rank_zero() else None)[0])


class MicroBatch(NamedTuple):
    rows: range
    is_real: bool  # false for a dummy, whose results are discarded


def micro_batches(lengths: Sizes, budget: int) -> list[MicroBatch]:
    """Split this rank's rows into micro-batches of at most `budget` tokens.

    FSDP needs every rank in every forward pass, so a rank with fewer micro-batches is padded with dummy ones.
    """
    edges = [-(-len(lengths) * share // world_size) for share in range(world_size + 1)]
    shares = [
        [range(start + run.start, start + run.stop) for run in split_by_budget(lengths[start:stop], budget)]
        for start, stop in pairwise(edges)
    ]
    missing = max(map(len, shares)) - len(shares[rank])
    return [MicroBatch(rows, is_real=True) for rows in shares[rank]] + [MicroBatch(range(1), is_real=False)] * missing


def gathered(compute: Callable[[range], Sequence[Tensor]], lengths: Sizes, budget: int) -> list[Tensor]:
    """Run `compute` on this rank's micro-batches. Return each of its outputs, concatenated over all ranks."""
    results = [(compute(rows), is_real) for rows, is_real in micro_batches(lengths, budget)]
    parts = [columns for columns, is_real in results if is_real]
    if world_size > 1:
        parts = [part for share in all_gather([[column.cpu() for column in part] for part in parts]) for part in share]
    return [torch.cat(column).to(own.device) for own, *column in zip(results[0][0], *parts, strict=True)]


def average_gradients(parameters: Sequence[Tensor]) -> None:
    if world_size == 1:
        return
    used = zip(*all_gather([parameter.grad is not None for parameter in parameters]), strict=True)
    pending = []
    for parameter in (parameter for parameter, by_rank in zip(parameters, used, strict=True) if any(by_rank)):
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.div_(world_size)
        pending.append(dist.all_reduce(parameter.grad, async_op=True))
    for work in pending:
        work.wait()
