"""Keep what a user's code does to its process from reaching the run."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn


@contextmanager
def contained() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_printing_to_stderr())
        stack.enter_context(_catching_exit())
        if torch := sys.modules.get("torch"):  # reward files often turn gradients off for good
            stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        yield


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Standard output holds a command's result, so even a scorer's subprocesses must not write there."""
    stdout, saved = sys.__stdout__ or sys.stdout, os.dup(1)
    stdout.flush()
    os.dup2(2, 1)
    try:
        yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def _catching_exit() -> Iterator[None]:
    """`os._exit(0)` would end the run as a success, with no model. A forked worker does end that way."""
    exit_now, pid = os._exit, os.getpid()

    def exit_or_raise(status: int) -> NoReturn:
        if os.getpid() != pid:
            exit_now(status)
        raise SystemExit(status)

    os._exit = exit_or_raise
    try:
        yield
    finally:
        os._exit = exit_now
