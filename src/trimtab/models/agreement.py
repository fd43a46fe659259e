"""Compare a fast path with plain transformers, so that a model which it gets wrong falls back to a slower one."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from trimtab.distributed import ranks

log = logging.getLogger(__name__)

# The mean absolute difference, over the mean absolute value. docs/tested.md says how much of it rounding takes.
FP32_TOLERANCE, BF16_TOLERANCE = 1e-3, 0.1


def disagreement(fast: Callable[[], Tensor], plain: Tensor, tolerance: float) -> str | None:
    """Run the fast path, and say how it fails to give the plain result. Return None if it does give it."""
    try:
        gap, size = (fast().double() - plain).abs().mean(), plain.double().abs().mean()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each family fails in its own way
        first_line = str(error).strip().partition("\n")[0]
        return f"fails with {type(error).__name__}: {first_line}"
    return None if gap <= tolerance * size else f"differs from the plain path by {float(gap / size):.1%}"


def on_any_rank(fault: str | None) -> str | None:
    """Return the first fault that any rank found, so that all ranks decide alike. Every rank must call this."""
    return next(filter(None, ranks.all_gather(fault)), None)


def warn_of_fallback(fast_path: str, fault: str, fallback: str) -> None:
    log.warning("%s %s. Falling back to %s, which is slower.", fast_path, fault, fallback)
