"""Share work between the processes that torchrun starts. In one process, each function is the plain thing.

All processes run the same code on the same global batch. They divide only the costly parts (sampling, reading,
scoring and the backward pass) and exchange the results. So whitening, KL control, Z and every metric are global
without a method knowing of it.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trimtab.data.batching import split_by_budget

T = TypeVar("T")

# Not read from torch, so that a process group of the user's own does not make trimtab wait for it.
world_size, rank = 1, 0


@contextmanager
def process_group() -> Iterator[None]:
    global world_size, rank
    if cuda := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # The others wait while the leader moves a checkpoint.
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=timedelta(hours=2))
    world_size, rank = dist.get_world_size(), dist.get_rank()
    try:
        yield
    finally:
        world_size, rank = 1, 0
    dist.destroy_process_group()  # not after a fault, since NCCL would wait for the others


def is_rank_zero() -> bool:
    return rank == 0


def all_gather(value: T) -> list[T]:
    values: list[Any] = [value] * world_size
    if world_size > 1:
        dist.all_gather_object(values, value)
    return values


def on_rank_zero(work: Callable[[], T]) -> T | None:
    """Only the leader does the work. All wait for it, and get its result."""
    return all_gather(work() if is_rank_zero() else None)[0]


class MicroBatch(NamedTuple):
    rows: range
    counts: bool


def micro_batches(lengths: Sequence[int], budget: int) -> list[MicroBatch]:
    """This process's rows, in runs that fit the budget.

    A sharded model needs all processes in every pass, so one that runs out takes turns that do not world_size.
    """
    edges = [-(-len(lengths) * share // world_size) for share in range(world_size + 1)]
    shares = [
        [range(start + run.start, start + run.stop) for run in split_by_budget(lengths[start:stop], budget)]
        for start, stop in pairwise(edges)
    ]
    idle = max(map(len, shares)) - len(shares[rank])
    return [MicroBatch(rows, counts=True) for rows in shares[rank]] + [MicroBatch(range(1), counts=False)] * idle


def gathered(compute: Callable[[range], Sequence[Tensor]], lengths: Sequence[int], budget: int) -> list[Tensor]:
    """The columns that `compute` gives for a run of rows, for all rows."""
    results = [(compute(turn.rows), turn.counts) for turn in micro_batches(lengths, budget)]
    parts = [columns for columns, counts in results if counts]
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
