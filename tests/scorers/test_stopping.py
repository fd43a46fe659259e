"""A signal ends a scorer that hangs, though training defers signals to the end of a step."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from trimtab import worker
from trimtab.errors import Stopped
from trimtab.signals import STOP_SIGNALS, deferring_signals


def signal_and_sleep(kind, seconds):
    os.kill(os.getppid(), kind)
    time.sleep(seconds)
    return "done"


@pytest.mark.parametrize("kind", STOP_SIGNALS)
def test_one_signal_ends_a_hung_call(monkeypatch, kind):
    monkeypatch.setattr(worker, "PATIENCE_SECONDS", 0.01)
    with pytest.raises(Stopped, match="a scorer did not return"), deferring_signals():
        worker.Worker().call(signal_and_sleep, kind, 1000)


@pytest.mark.parametrize("kind", STOP_SIGNALS)
def test_a_call_that_returns_is_not_cut_short(kind):
    with pytest.raises(Stopped, match="at the end of training"), deferring_signals():
        returned = worker.Worker().call(signal_and_sleep, kind, 0.3)
    assert returned == "done"


def test_a_worker_outlasts_a_sigterm_to_every_process():
    own = worker.Worker()
    process = own.call(os.getpid)
    own.call(signal.raise_signal, signal.SIGTERM)
    assert own.call(os.getpid) == process


def fork_and_terminate():
    fork = multiprocessing.get_context("fork")
    started = fork.Event()
    child = fork.Process(target=lambda: (started.set(), time.sleep(1000)))
    child.start()
    started.wait()
    child.terminate()
    child.join()
    return child.exitcode


def test_a_function_can_terminate_a_process_that_it_forked():
    assert worker.Worker().call(fork_and_terminate, timeout=60) == -signal.SIGTERM


def test_a_hung_worker_does_not_outlive_a_run_that_is_killed():
    program = (
        "import os; from trimtab.worker import shared_worker as worker; print(worker.call(os.getpid), flush=True);"
        "worker.call(os.system, f'kill -9 {os.getpid()}; sleep 1000')"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)  # the worker holds stderr
    assert ended.returncode == -9
    with suppress(psutil.NoSuchProcess):
        left, deadline = psutil.Process(int(ended.stdout)), time.monotonic() + 30
        while left.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.1)


def test_sigterm_ends_a_run_whose_scorer_hangs_in_training(project, monkeypatch):
    project.write(
        "hanging.py",
        "import os, signal, time\ndef score(_, texts):\n"
        "    if len(texts) == 8: os.kill(os.getppid(), signal.SIGTERM), time.sleep(1000)\n"
        "    return map(len, texts)",
    )
    monkeypatch.setattr(worker, "PATIENCE_SECONDS", 0.01)
    result = project.scored_by({"function": "hanging.py:score"})("run")
    assert result.status == 143 and "a scorer did not return" in result.err
    assert project.runs()[-1].info.status == "KILLED"
