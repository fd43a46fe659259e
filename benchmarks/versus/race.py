"""Trains both sides in turns, and finds when each reached the target."""

import importlib
import math
import multiprocessing
import os
import sys
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import pairwise, zip_longest
from typing import NamedTuple

from benchmarks.versus.products import ceiling
from benchmarks.versus.stopwatch import Stopwatch
from benchmarks.versus.workloads import KL_BUDGET

# Each run gets a new process, which has a peak of memory of its own.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["transformers.modeling_utils", "torch._dynamo"])


class Side(NamedTuple):
    name: str
    module: str
    packages: str | None = None  # the folder that TRL was installed into


class Check(NamedTuple):
    steps: float
    seconds: float
    quality: float
    kl: float = 0


@dataclass
class Result:
    side: str
    seed: int
    checks: list[Check] = field(default_factory=list)
    peak_bytes: int = 0
    target: float = math.nan
    steps: float = math.inf  # at the target, like the seconds
    seconds: float = math.inf
    ceiling: float = 0  # the best of those timed at its checks, since a busy machine reads low
    share_of_ceiling: float | None = None


def heat(sides, run, referee, start):
    """Return each side's result for one seed. `start` is the quality of the model that they start from."""
    workload, results = run.workload, [Result(side.name, run.seed, [Check(0, 0, start)]) for side in sides]
    attempts = [attempt(side, run, referee, result) for side, result in zip(sides, results, strict=True)]
    for _ in zip_longest(*attempts):  # in turns, so that a change in the machine's speed meets both sides
        pass
    worse = min((each.checks[-1].quality for each in results), key=lambda quality: workload.sign * quality)
    for result in results:
        result.target = workload.target or worse
        if (reached := crossing(result, workload)) and reached.kl <= KL_BUDGET:
            result.steps, result.seconds = reached.steps, reached.seconds
    return results


def attempt(side, run, referee, result):
    """Train to the last step, or to a fixed target. Fill in `result`, and yield at each check."""
    workload = run.workload
    with closing(reports(side, run)) as running:
        for steps, seconds, result.peak_bytes, _ in running:
            result.ceiling = max(result.ceiling, ceiling(run.bf16))
            referee.load(run.weights)
            result.checks.append(Check(steps, seconds, referee.quality(), referee.kl()))
            if workload.target and workload.reaches(result.checks[-1].quality, workload.target):
                break
            yield


def crossing(result, workload):
    """Return the point at which the line through its checks first meets the target, if that is beyond the start."""
    if workload.reaches(result.checks[0].quality, result.target):
        return None
    for before, after in pairwise(result.checks):
        if workload.reaches(after.quality, result.target):
            share = (result.target - before.quality) / (after.quality - before.quality)
            return Check(*(first + share * (second - first) for first, second in zip(before, after, strict=True)))
    return None


def share_of_ceiling(side, run, result):
    """Repeat the steps up to the first check, which a seed makes the same, and count their matrix products."""
    with closing(reports(side, replace(run, counts_products=True))) as running:
        return next(running).operations / result.checks[1].seconds / result.ceiling


def reports(side, run):
    """Yield each report of the run's stopwatch. The run waits until the next is asked for."""
    pipe, other_end = processes.Pipe()
    process = processes.Process(target=_train, args=(side, run, other_end))
    process.start()
    other_end.close()  # so that a crash ends the reading
    try:
        for _ in range(run.workload.steps // run.workload.steps_between_checks):
            yield pipe.recv()
            pipe.send("go on")
    finally:
        process.kill()
        process.join()


def _train(side, run, pipe):
    os.dup2(2, 1)  # what libraries print is no part of the table
    if side.packages:
        sys.path.insert(0, side.packages)
    importlib.import_module(f"benchmarks.versus.{side.module}").train(run, Stopwatch(run, pipe))
