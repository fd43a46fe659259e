import time
from collections.abc import Callable
from statistics import median

import torch


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def side_by_side(title: str, ours: Callable[[], object], peer: Callable[[], object], rounds: int = 3) -> None:
    """The two take turns, after one round of warm-up."""
    times = [(seconds(ours), seconds(peer)) for _ in range(rounds + 1)][1:]
    ratios = [theirs / own for own, theirs in times]
    own, theirs = map(median, zip(*times, strict=True))
    print(f"{title}: {own:.2f} s beside {theirs:.2f} s, {median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})")
