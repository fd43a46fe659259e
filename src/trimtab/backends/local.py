"""Run the pipeline's steps on this computer, in one process, so that torch is imported only once."""

import time
import uuid
from collections.abc import Sequence
from contextlib import suppress

from trimtab.config.schema import Config
from trimtab.errors import Stopped, TrimtabError
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import Failure
from trimtab.runtime.finish import finish_without_store
from trimtab.runtime.parameter import as_parameter, check_forced
from trimtab.runtime.steps import Watcher, finish_step, stage_step, start_step
from trimtab.stages.catalog import stages_of


def run_here(
    config: Config, until: str, processes: int, watch: Watcher, outcome: Record, force: Sequence[str] = ()
) -> None:
    """Run the pipeline. `outcome` is filled in even if the run fails."""
    check_forced(config, force, until)
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}"
    execution, parameter = Execution(config, name), as_parameter(config.written())
    try:
        execution.begin(config, processes, force)
    except TrimtabError as fault:
        outcome.update(finish_without_store(execution, Failure.of("start", fault)))
        raise
    try:
        try:
            _run_steps(config, parameter, name, until, watch)
        except (Exception, Stopped):
            with suppress(Exception, Stopped):  # the first failure is the cause, even if closing the run fails too
                finish_step(parameter, name)
            raise
        finish_step(parameter, name)
    finally:
        with suppress(TrimtabError):
            outcome.update(execution.read("outcome"))


def _run_steps(config: Config, parameter: str, name: str, until: str, watch: Watcher) -> None:
    if start_step(parameter, name, until=until):
        uris: dict[str, str] = {}
        for stage, upstream in stages_of(config, until).items():
            uris[stage] = stage_step(stage, parameter, name, {other: uris[other] for other in upstream}, watch)
