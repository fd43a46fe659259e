"""The exit handler: write the execution's outcome and report, and close its MLflow run."""

import logging
import time
from contextlib import suppress

from trimtab.errors import TrimtabError
from trimtab.evaluation.report import render
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import Failure, retry_transient
from trimtab.runtime.mirror import history_of, mirror
from trimtab.runtime.outcome import make_outcome, read_outcome
from trimtab.runtime.webhook import notify
from trimtab.tracking.run import Run
from trimtab.tracking.server import explained

log = logging.getLogger(__name__)


def finish(execution: Execution) -> Record:
    config = execution.given
    try:
        # A server that took the start of the run is worth waiting for.
        outcome = retry_transient(
            lambda: conclude(execution, read_outcome(execution), wait=bool(execution.read("mlflow")))
        )
    except TrimtabError as fault:
        # Without the store, all that is left to say is that it failed.
        with suppress(TrimtabError), explained(config.tracking_uri):
            Run(config.tracking_uri, config.name, execution.name, time.time()).close("FAILED", time.time())
        notify(config, make_outcome(config.name, execution.name, {}, Failure.of("finish", fault)))
        raise
    if outcome["run_id"]:
        catch_up(execution)
    notify(config, outcome)
    return outcome


def conclude(execution: Execution, outcome: Record, wait: bool) -> Record:
    """Store the outcome and the report, and tell MLflow. With `wait`, an outage of MLflow is waited for."""
    histories = {stage: history_of(result["uri"]) for stage, result in outcome["stages"].items()}
    report = render(outcome, histories, execution.begun["config"])
    execution.store.storage.write(outcome["report"], report.encode())
    execution.write("outcome", outcome)

    def tell_mlflow() -> str:
        return mirror(execution, outcome, histories, report)

    try:
        outcome["run_id"] = retry_transient(tell_mlflow) if wait else tell_mlflow()
        execution.write("outcome", outcome)
    except TrimtabError as fault:
        log.warning("MLflow will get this run's results from the store when a later run ends. %s", fault)
    return outcome


def catch_up(execution: Execution) -> None:
    """Close the runs that ended while MLflow was down, or that were killed or terminated outright."""
    for other in execution.others_open():
        try:
            if other.read("begun") and (other.read("outcome") or other.was_killed() or execution.displaced(other)):
                conclude(other, other.read("outcome") or read_outcome(other, abandoned=True), wait=False)
        except TrimtabError as fault:
            log.warning("The earlier run %s could not be closed. %s", other.name, fault)
