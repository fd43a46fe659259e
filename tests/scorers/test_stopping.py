"""A signal ends a scorer that hangs, though training defers signals to the end of a step."""

import multiprocessing
import signal
import time
from contextlib import suppress

import pytest

from trimtab.errors import STOP_SIGNALS, Stopped
from trimtab.scorers import stopping
from trimtab.scorers.base import Completions, Scores

BATCH = Completions([""], ["a"])


@pytest.fixture
def deferred(monkeypatch):
    """The signals that reached a handler which, like that of training, only takes note."""
    received = []
    monkeypatch.setattr(stopping, "exit_despite_stuck_threads", lambda status: None)
    previous = {kind: signal.signal(kind, lambda kind, _: received.append(kind)) for kind in STOP_SIGNALS}
    yield received
    for kind, handler in previous.items():
        signal.signal(kind, handler)


@pytest.mark.parametrize("kind", STOP_SIGNALS)
@pytest.mark.parametrize("swallowed", [(), BaseException])
def test_one_signal_ends_a_hung_scorer(deferred, monkeypatch, kind, swallowed):
    def hung(_):
        with suppress(swallowed):
            signal.raise_signal(kind)
            time.sleep(1000)
        return Scores([0])

    monkeypatch.setattr(stopping, "PATIENCE_SECONDS", 0.01)
    with pytest.raises(Stopped, match="a scorer did not return"):
        stopping.stoppable(hung)(BATCH)


def test_a_scorer_that_returns_is_not_cut_short_by_a_repeated_sigterm(deferred):
    def busy(_):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        return Scores([1])

    assert stopping.stoppable(busy)(BATCH).values == [1] and deferred == [signal.SIGTERM] * 2


def test_a_scorer_can_terminate_a_process_that_it_forked(deferred):
    def terminating(_):
        fork = multiprocessing.get_context("fork")
        started = fork.Event()
        worker = fork.Process(target=lambda: (started.set(), time.sleep(1000)))
        worker.start()
        started.wait()
        worker.terminate()
        worker.join()
        return Scores([worker.exitcode])

    assert stopping.stoppable(terminating)(BATCH).values == [-signal.SIGTERM]


def test_sigterm_ends_a_run_whose_scorer_hangs_in_training(project, deferred, monkeypatch):
    project.write(
        "hanging.py",
        "import signal, time\ndef score(_, texts):\n"
        "    if len(texts) == 8: signal.raise_signal(signal.SIGTERM), time.sleep(1000)\n"
        "    return map(len, texts)",
    )
    monkeypatch.setattr(stopping, "PATIENCE_SECONDS", 0.01)
    result = project.scored_by({"function": "hanging.py:score"})("run")
    assert result.status == 143 and "a scorer did not return" in result.err
    assert project.runs()[-1].info.status == "KILLED"
