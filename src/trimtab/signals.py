"""Let training put off SIGTERM and Ctrl-C until it can store a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from trimtab.errors import Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

stop_requested = threading.Event()  # set while a signal is being put off


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Within it, a signal only sets `stop_requested`. A second Ctrl-C stops at once."""

    def defer(kind: int, _: object) -> None:
        if stop_requested.is_set() and kind == signal.SIGINT:  # a second SIGTERM does not, since Argo sends two
            raise Stopped("Stopped in the middle of a step. Run the same command to go on from the last checkpoint.")
        stop_requested.set()

    previous = {kind: signal.signal(kind, defer) for kind in STOP_SIGNALS}
    try:
        yield
        if stop_requested.is_set():
            raise Stopped("Stopped at the end of training. Run the same command to go on.")
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)
        stop_requested.clear()
