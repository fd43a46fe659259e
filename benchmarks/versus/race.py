"""Takes both sides to a workload's target: a search over learning rates, and then the other seeds."""

import importlib
import math
import multiprocessing
import os
import sys
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import NamedTuple

from benchmarks.versus.stopwatch import Stopwatch
from benchmarks.versus.workloads import KL_BUDGET

SEEDS = 3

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
    rate: float
    seed: int
    checks: list[Check] = field(default_factory=list)
    peak_bytes: int = 0
    steps: float = math.inf  # at the target, like the seconds and the KL
    seconds: float = math.inf
    kl: float = 0


def race(sides, run, referee):
    """Yield every run's result: of the search, on the first seed, and then of each side's best rate on the others."""
    start, best = Check(0, 0, referee.quality()), {}

    def heat(rates, seed, steps_to_beat):
        results = [Result(side.name, rates[side.name], seed, [start]) for side in sides]
        attempts = [
            attempt(side, replace(run, rate=result.rate, seed=seed), referee, result, steps_to_beat.get(side.name))
            for side, result in zip(sides, results, strict=True)
        ]
        for _ in zip_longest(*attempts):  # in turns, so that a change in the machine's speed meets both sides
            pass
        return results

    for rate in run.workload.rates:
        for result in heat({side.name: rate for side in sides}, 0, {name: each.steps for name, each in best.items()}):
            best[result.side] = min(best.get(result.side, result), result, key=lambda each: each.steps)
            yield result
    for seed in range(1, SEEDS):
        yield from heat({name: each.rate for name, each in best.items()}, seed, {})


def attempt(side, run, referee, result, steps_to_beat=None):
    """Train until the target is reached or the steps to beat are spent. Fill in `result`, and yield at each check."""
    workload = run.workload
    with closing(reports(side, run)) as running:
        for steps, seconds, result.peak_bytes in running:
            referee.load(run.weights)
            result.checks.append(Check(steps, seconds, referee.quality(), referee.kl()))
            if workload.is_reached_by(result.checks[-1].quality) or steps >= (steps_to_beat or math.inf):
                break
            yield
    if not workload.is_reached_by(result.checks[-1].quality):
        return
    if workload.reads_ahead and not side.packages:
        result.checks[1:] = timed_again(side, run, result.checks[1:])
    reached = crossing(*result.checks[-2:], workload.target)
    if reached.kl <= KL_BUDGET:
        result.steps, result.seconds, result.kl = reached.steps, reached.seconds, reached.kl


def timed_again(side, run, checks):
    """Return the checks with the times of a run that plans only the steps that were needed."""
    times = [seconds for _, seconds, _ in reports(side, replace(run, steps=checks[-1].steps))]
    return [check._replace(seconds=seconds) for check, seconds in zip(checks, times, strict=True)]


def crossing(before, after, target):
    """Return the point at which the line between two checks meets the target."""
    share = (target - before.quality) / (after.quality - before.quality)
    return Check(*(first + share * (second - first) for first, second in zip(before, after, strict=True)))


def reports(side, run):
    """Yield each report of the run's stopwatch. The run waits until the next is asked for."""
    pipe, other_end = processes.Pipe()
    process = processes.Process(target=_train, args=(side, run, other_end))
    process.start()
    other_end.close()  # so that a crash ends the reading
    try:
        for _ in range(run.steps // run.workload.steps_between_checks):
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
