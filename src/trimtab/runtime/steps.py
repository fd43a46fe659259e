"""The pipeline's steps, with the inputs that their components take. A pod and `trimtab run` call the same functions."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from trimtab.runtime.attempts import attempting, reopen
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import retry_transient
from trimtab.runtime.finish import catch_up, finish
from trimtab.runtime.parameter import forced, from_parameter, overridden
from trimtab.runtime.stage import run_stage
from trimtab.runtime.start import start
from trimtab.tracking.events import Subscriber

Watcher = Callable[[Execution, str], AbstractContextManager[Subscriber]]  # shows a stage's progress


def start_step(config: str, execution: str, overrides: str = "", until: str = "") -> bool:
    """Return whether any stage has work to do."""
    run = Execution(from_parameter(config), execution)
    with attempting(run, "start"):
        retry_transient(lambda: run.begin(overridden(run.given, overrides), force=forced(overrides)))
        retry_transient(lambda: reopen(run))
        if run.begun.get("mutex"):  # a terminated workflow may have left its run open, and this one may take hours
            retry_transient(lambda: catch_up(run))
        return retry_transient(lambda: start(run, until))


def stage_step(stage: str, config: str, execution: str, upstream: Mapping[str, str], watch: Watcher) -> str:
    """Return the URI of the stage's artifact."""
    run = Execution(from_parameter(config), execution)
    with watch(run, stage) as subscriber, attempting(run, stage):
        retry_transient(lambda: reopen(run))
        return retry_transient(lambda: run_stage(run, stage, upstream, subscriber)).uri


def finish_step(config: str, execution: str) -> Record:
    """Return the run's outcome."""
    return finish(Execution(from_parameter(config), execution))
