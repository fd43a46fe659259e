import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    started = now()
    work()
    return now() - started


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    # Not ru_maxrss, which starts at the parent's peak.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def side_by_side(
    title: str, ours: Callable[[], object], peer: Callable[[], object], rounds: int = 3, tokens: int = 0
) -> None:
    """The two take turns, after one round of warm-up. Given the tokens of a round, it shows those for each second."""
    times = [(seconds(ours), seconds(peer)) for _ in range(rounds + 1)][1:]
    ratios = [theirs / own for own, theirs in times]
    own, theirs = (
        f"{tokens / each:.0f} tokens/s" if tokens else f"{each:.2f} s" for each in map(median, zip(*times, strict=True))
    )
    print(f"{title}: {own} beside {theirs}, {median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})", flush=True)
