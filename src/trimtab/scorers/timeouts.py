"""Put a time limit on code that runs in this process."""

import faulthandler
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from os import _exit
from typing import NoReturn

from trimtab.errors import InputError

REPEAT_SECONDS = 1.0  # cleanup code that hangs in its turn is interrupted again
GRACE_SECONDS = 60.0
EXIT_SECONDS = 10.0
STDERR = 2


class TimedOut(BaseException):
    """Like KeyboardInterrupt, it must pass the `except Exception` of the code that it interrupts."""


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise TimedOut inside the block once the time is up. Only the main thread can be interrupted.

    The block stays on the calling thread, since users' scorers often set alarms of their own. Code that cannot be
    interrupted, or that swallows the interruption, ends the process with a traceback after GRACE_SECONDS more.
    """
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    done, expired = threading.Event(), TimedOut()

    def interrupt(*_: object) -> None:
        if not done.is_set():
            exit_despite_stuck_threads(InputError.exit_status)
            raise expired.with_traceback(None)

    def watch() -> None:
        pause = seconds + REPEAT_SECONDS
        while not done.wait(pause):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)
            pause = REPEAT_SECONDS

    # The kernel's timer works while C code holds the GIL. The thread works after the block has cancelled that timer.
    watcher = threading.Thread(target=watch, daemon=True)
    outer_handler = signal.signal(signal.SIGALRM, interrupt)
    watcher.start()
    faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True, file=STDERR)
    outer_timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    started = time.monotonic()
    try:
        yield
    finally:
        done.set()
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()
        watcher.join()
        signal.signal(signal.SIGALRM, outer_handler)
        if (left := outer_timer[0]) > 0:
            signal.setitimer(signal.ITIMER_REAL, max(left - (time.monotonic() - started), 1e-3), outer_timer[1])
    if expired.__traceback__:  # a bare `except` swallowed it, so the block's result is not to be trusted
        raise expired


@cache
def exit_despite_stuck_threads(status: int) -> None:
    """Python waits for a pool's workers before it exits, and those of a scorer that was interrupted may never end."""
    exiting = threading.Event()

    def force() -> NoReturn:
        exiting.wait()
        time.sleep(EXIT_SECONDS)
        _exit(status)

    threading.Thread(target=force, daemon=True).start()
    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]  # `atexit` runs only after that wait
