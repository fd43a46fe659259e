"""Workers that are forked from another. They start in milliseconds, and share the modules that it has imported."""

import atexit
import os
import signal
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

import psutil

from trimtab.worker import Worker, serve


class ForkedWorker(Worker):
    outlives_timeouts = True

    def __init__(self, parent: Worker) -> None:
        super().__init__()
        self._parent, self._waited = parent, 0.0

    def _start(self) -> tuple[Connection, Any]:
        with Listener() as listener:
            process = _Grandchild(self._parent.call(_fork, listener.address), self._parent)
            return listener.accept(), process

    def _clock(self) -> float:
        """Time spent waiting for a core does not count, or many calls at once would time each other out."""
        with suppress(OSError):  # only Linux tells
            self._waited = int(Path(f"/proc/{self._process.pid}/schedstat").read_text().split()[1]) / 1e9
        return super()._clock() - self._waited


def _fork(address: str) -> int:
    """Run in the parent: start a worker that serves this address, and return its process id."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the system reaps it
    with Client(address) as connection:
        if pid := os.fork():
            return pid
        try:
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            atexit._clear()  # those so far are the parent's
            serve(connection.fileno())
            atexit._run_exitfuncs()
        finally:
            os._exit(0)


class _Grandchild:
    """As much of `Popen` as a worker needs. Only a process's parent could learn its status."""

    returncode = "unknown"

    def __init__(self, pid: int, parent: Worker) -> None:
        self.pid, self._process = pid, psutil.Process(pid)
        self._parent = parent  # it is kept until this one has ended, which would otherwise be killed with it

    def poll(self) -> str | None:
        with suppress(psutil.NoSuchProcess):
            if self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE:
                return None
        return self.returncode

    def send_signal(self, kind: int) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.send_signal(kind)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout: float = 0) -> None:
        with suppress(psutil.TimeoutExpired):
            self._process.wait(timeout if self.poll() is None else 0)
