"""Workers that are forked from another. They start in milliseconds, and share the modules that it has imported."""

import os
import signal
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import psutil

from trimtab.worker import Worker, serve


class ForkedWorker(Worker):
    outlives_timeouts = True

    def __init__(self, parent: Worker) -> None:
        super().__init__()
        self._parent = parent

    def _start(self) -> tuple[Connection, Any]:
        with Listener() as listener:
            process = _Grandchild(self._parent.call(_fork, listener.address))
            return listener.accept(), process


def _fork(address: str) -> int:
    """Run in the parent: start a worker that serves this address, and return its process id."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the system reaps it
    with Client(address) as connection:
        if pid := os.fork():
            return pid
        try:
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            serve(connection.fileno())
        finally:
            os._exit(0)


class _Grandchild:
    """As much of `Popen` as a worker needs. Only a process's parent could learn its status."""

    returncode = "unknown"

    def __init__(self, pid: int) -> None:
        self.pid, self._process = pid, psutil.Process(pid)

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
