"""The pipeline's steps, with the inputs that their components take. A pod and `trimtab run` call the same functions."""

import logging
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress

from trimtab.errors import Stopped, TrimtabError, explaining_exhaustion
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import Failure, retry_transient
from trimtab.runtime.finish import catch_up, close_abandoned, conclude, finish
from trimtab.runtime.outcome import read_outcome
from trimtab.runtime.parameter import forced, from_parameter, overridden
from trimtab.runtime.stage import run_stage
from trimtab.runtime.start import start
from trimtab.runtime.trials import run_trials
from trimtab.tracking.events import Subscriber
from trimtab.tracking.server import explained

Watcher = Callable[[Execution, str], AbstractContextManager[Subscriber]]  # shows a stage's progress

log = logging.getLogger(__name__)

POD_STOPPED = "Its pod was told to stop: the run was terminated, or the pod was evicted, deleted or out of time."


def start_step(config: str, execution: str, overrides: str = "", until: str = "") -> bool:
    """Return whether any stage has work to do."""
    run = Execution(from_parameter(config), execution)
    with attempting(run, "start"):
        retry_transient(lambda: run.begin(overridden(run.given, overrides), force=forced(overrides)))
        retry_transient(lambda: reopen(run))
        if not run.is_local:  # a terminated workflow may have left its run open, and this one may take hours
            retry_transient(lambda: catch_up(run))
        if pending := retry_transient(lambda: start(run, until)):
            run_trials(run)
        return pending


def stage_step(stage: str, config: str, execution: str, upstream: Mapping[str, str], watch: Watcher) -> str:
    """Return the URI of the stage's artifact."""
    run = Execution(from_parameter(config), execution)
    with watch(run, stage) as subscriber, attempting(run, stage):
        retry_transient(lambda: reopen(run))
        return retry_transient(lambda: run_stage(run, stage, upstream, subscriber)).uri


def finish_step(config: str, execution: str) -> Record:
    """Return the run's outcome."""
    return finish(Execution(from_parameter(config), execution))


@contextmanager
def attempting(execution: Execution, step: str) -> Iterator[None]:
    try:
        with explaining_exhaustion():
            yield
    except (Exception, Stopped) as error:
        with suppress(TrimtabError, OSError):  # the store may be the very thing that failed
            _record(execution, Failure.of(step, error))
        raise


def reopen(execution: Execution) -> None:
    """Forget how an earlier attempt ended, now that the engine tries again."""
    execution.erase("failure")
    if not execution.read("outcome"):
        return
    execution.mark_open()
    for record in ("webhook", "abandoned", "outcome"):
        execution.erase(record)
    try:
        with explained(execution.given.tracking_uri):
            execution.open_run().reopen()
    except TrimtabError as fault:
        log.warning("MLflow shows an earlier attempt's status until this run ends. %s", fault)


def _record(execution: Execution, failure: Failure) -> None:
    if failure.exit_status != Stopped.exit_status or execution.is_local:
        execution.write("failure", failure._asdict())
        return
    # A terminated workflow gets no exit handler, so the pod closes the run itself. A retry opens it again.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Argo and the kubelet may each send one
    if execution.is_closed:  # the exit handler of a stopped workflow does not wait for its pods, and knows the cause
        return
    execution.write("failure", failure._replace(message=f"{POD_STOPPED} {failure.message}")._asdict())
    conclude(execution, read_outcome(execution), wait=False)
    if execution.owes_webhook and execution.was_killed():
        close_abandoned(execution)
