"""Run code that may hang, crash or print in a process of its own, which can be killed.

Users' functions and tools run here, and so do math-verify, regular expressions and requests to scoring servers. The
process has the working folder and import path of the one that starts it. It is no sandbox.
"""

import asyncio
import faulthandler
import logging
import math
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

from trimtab.errors import Stopped, TrimtabError
from trimtab.signals import stop_requested

POLL_SECONDS = 0.1
GRACE_SECONDS = 2.0  # to report where it hangs, or to run its exit handlers
PATIENCE_SECONDS = 10.0  # for a call to return after a signal to stop
FRAMES_SHOWN = 12

_SERVE = "import sys; sys.path[:] = sys.argv[2:]; from trimtab.worker import serve; serve(int(sys.argv[1]))"


class Fault(Exception):
    """A call raised an error, or ended its process."""

    def __init__(self, what: str, lines: str = "", texts: tuple[str, ...] = ()) -> None:
        self.what = what  # it finishes the sentence "The function ..."
        self.lines = lines  # its traceback, to end a message with
        self.texts = texts  # the strings in its frames' variables, innermost first; one may be the response at fault

    @classmethod
    def of(cls, error: BaseException) -> Self:
        steps = [
            (frame, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not Path(frame.f_code.co_filename).is_relative_to(Path(__file__).parent)
            and not frame.f_globals.get("__name__", "").startswith("asyncio.")
        ]
        if not steps and isinstance(error.__context__, asyncio.CancelledError):  # a coroutine was interrupted
            return cls.of(error.__context__)
        lines = "".join(traceback.StackSummary.extract(iter(steps[:FRAMES_SHOWN])).format())
        lines = (lines + "  ..." * (len(steps) > FRAMES_SHOWN)).rstrip()
        texts = tuple(value for frame, _ in steps[::-1] for value in frame.f_locals.values() if type(value) is str)
        what = f"called exit({error.code!r})" if isinstance(error, SystemExit) else f"raised {error!r:.1000}"
        return cls(what, lines and f"\n{lines}", texts)


class TimedOut(Fault):
    """A call ran past its time limit."""


class Worker:
    """Its process starts with the first call, and keeps its state from one call to the next unless it is killed."""

    outlives_timeouts = False  # if true, a call that runs too long is interrupted, and killed only if that fails

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        """`variables` are the process's environment variables. Default: those of this one."""
        self._variables, self._lock, self.is_running, self._longest_call = variables, threading.Lock(), False, 0.0

    def call(self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Any:
        """Return what the function returns, and await that if need be. All of these must be picklable."""
        with self._lock:
            try:
                value, error, records = self._exchange((function, arguments), timeout)
            except BaseException:
                self._kill()
                raise
        for record in records:
            logging.getLogger(record.name).handle(record)
        if error:
            raise error
        return value

    def _exchange(self, request: object, timeout: float | None) -> Any:
        if not self.is_running:
            self._connection, self._process = self._start()
            self.is_running, self._close = True, weakref.finalize(self, _close, self._process, self._connection)
        try:
            self._connection.send(request)
            self._connection.recv()  # it has started and unpickled the request, which the limit does not cover
            if self._answers_within(timeout or math.inf):
                return self._connection.recv()
            self._process.send_signal(signal.SIGINT)  # its traceback then shows where it was
            reply = self._connection.recv() if self._connection.poll(GRACE_SECONDS) else None
        except (EOFError, ConnectionError):
            self._kill()
            raise Fault(f"ended its process with status {self._process.returncode}") from None
        where = (reply[1].lines, reply[1].texts) if reply and isinstance(reply[1], Fault) else ()
        timed_out = TimedOut(f"ran for over {timeout:g} s", *where)
        if reply and self.outlives_timeouts:
            return None, timed_out, reply[2]
        raise timed_out

    def _answers_within(self, seconds: float) -> bool:
        """After a signal to stop, wait long enough for a normal call, so that the step can end and be saved."""
        started = signalled = self._clock()
        while not self._connection.poll(POLL_SECONDS):
            if self._process.poll() is not None:  # a child of its own may be holding the connection open
                raise EOFError
            if (now := self._clock()) - started > seconds:
                return False
            if not stop_requested.is_set():
                signalled = now  # it stops moving once a signal has come
            elif now - signalled > max(PATIENCE_SECONDS, 3 * self._longest_call):
                raise Stopped("Told to stop, and a scorer did not return. Run again to go on from the last checkpoint.")
        self._longest_call = max(self._longest_call, self._clock() - started)
        return True

    def _clock(self) -> float:
        return time.monotonic()

    def _start(self) -> tuple[Connection, "subprocess.Popen[bytes]"]:
        ours, theirs = Pipe()
        with theirs:
            return ours, subprocess.Popen(
                [sys.executable, "-u", "-c", _SERVE, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output holds a command's result
                env=self._variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that it outlives a Ctrl-C until training has ended its step
            )

    def _kill(self) -> None:
        if self.is_running:
            self.is_running = False
            self._process.kill()
            self._close()


shared_worker = Worker()  # for trimtab's own functions. Each file of a user's gets another


def _close(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    """Let the process exit, and then kill all that is left of its group."""
    connection.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def serve(descriptor: int) -> None:
    """Be the worker's process: answer calls until the connection closes."""
    connection, records = Connection(descriptor), SimpleQueue[logging.LogRecord]()
    loop = asyncio.Runner()  # one for all calls, as in TRL, so that an async client outlives a call
    del sys.argv[1:]
    logging.getLogger("trimtab").handlers = [QueueHandler(records)]
    logging.getLogger("trimtab").propagate = False
    # Argo sends SIGTERM to every process in a pod, and training still needs this one to end its step.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    faulthandler.enable()
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            function, arguments = connection.recv()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            connection.send(None)
            try:
                value, error = function(*arguments), None
                value = loop.run(value) if asyncio.iscoroutine(value) else value
            except BaseException as raised:
                value, error = None, raised if isinstance(raised, TrimtabError) else Fault.of(raised)
            signal.signal(signal.SIGINT, lambda *_: None)  # one that comes too late must not end the process
            connection.send((value, error, [records.get() for _ in range(records.qsize())]))


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
