"""Let SIGTERM or Ctrl-C end a scorer that hangs. Training would wait for the end of its step."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from os import _exit
from types import FrameType

from trimtab.errors import STOP_SIGNALS, Stopped
from trimtab.scorers.base import Completions, Scorer, Scores
from trimtab.scorers.faults import STOPS
from trimtab.scorers.timeouts import REPEAT_SECONDS, exit_despite_stuck_threads

PATIENCE_SECONDS = 10.0
INTERRUPTIONS = 10  # code that swallows them all ends with its process


def stoppable(scorer: Scorer) -> Scorer:
    """After a signal, a call gets three times as long as any has taken, so that a slow scorer costs no checkpoint."""
    longest = 0.0

    def timed(batch: Completions) -> Scores:
        nonlocal longest
        started = time.monotonic()
        with _ending_after_signal(max(PATIENCE_SECONDS, 3 * longest)):
            scores = scorer(batch)
        longest = max(longest, time.monotonic() - started)
        return scores

    return timed


@contextmanager
def _ending_after_signal(patience: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    outer = {kind: handler for kind in STOP_SIGNALS if callable(handler := signal.getsignal(kind))}
    pid, done, overdue = os.getpid(), threading.Event(), threading.Event()
    insisting: list[threading.Thread] = []
    raised: list[BaseException] = []

    def insist(kind: int) -> None:
        for pause in (patience, *[REPEAT_SECONDS] * INTERRUPTIONS):
            if done.wait(pause):
                return
            overdue.set()
            signal.pthread_kill(threading.main_thread().ident or 0, kind)
        _exit(Stopped.exit_status)

    def handle(kind: int, frame: FrameType | None) -> None:
        if os.getpid() != pid:  # a worker that the scorer forked, and now terminates
            signal.signal(kind, signal.SIG_DFL)
            signal.raise_signal(kind)
        if not insisting:
            insisting.append(threading.Thread(target=insist, args=(kind,), daemon=True))
            insisting[0].start()
        try:
            if not overdue.is_set():
                outer[signal.Signals(kind)](kind, frame)
            elif not done.is_set():
                raise Stopped("Told to stop, and a scorer did not return. Run again to go on from the last checkpoint.")
        except STOPS as stop:
            exit_despite_stuck_threads(Stopped.exit_status)
            raised.append(stop)
            raise

    for kind in outer:
        signal.signal(kind, handle)
    try:
        yield
    finally:
        done.set()
        for thread in insisting:
            thread.join()
        for kind, handler in outer.items():
            signal.signal(kind, handler)
    if raised:  # the scorer swallowed it
        raise raised[0]
