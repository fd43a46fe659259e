"""The exit handler: write the execution's outcome and report, and close its MLflow run."""

import logging
import time
from contextlib import suppress

from trimtab.errors import TransientError, TrimtabError
from trimtab.runtime.cleaning import apply_retention
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import Failure, retry_transient
from trimtab.runtime.mirror import history_of, mirror
from trimtab.runtime.outcome import make_outcome, read_outcome
from trimtab.runtime.report import report_of
from trimtab.runtime.webhook import notify
from trimtab.tracking.run import Run, fail_if_running
from trimtab.tracking.server import explained

log = logging.getLogger(__name__)


def finish(execution: Execution) -> Record:
    try:
        # A server that took the start of the run is worth waiting for.
        outcome = retry_transient(
            lambda: conclude(execution, read_outcome(execution), wait=bool(execution.read("mlflow")))
        )
    except TrimtabError as fault:
        finish_without_store(execution, Failure.of("finish", fault))
        raise
    notify(execution.given, outcome)
    if outcome["run_id"]:
        catch_up(execution)
        apply_retention(execution)
    return outcome


def finish_without_store(execution: Execution, failure: Failure) -> Record:
    """Tell MLflow and the webhook all that is left to say: that the run failed."""
    config = execution.given
    outcome = make_outcome(config.name, execution.name, {}, failure)
    with suppress(TrimtabError), explained(config.tracking_uri):
        run = Run(config.tracking_uri, config.name, execution.name, time.time())
        run.set_tags({"trimtab.verdict": outcome["verdict"], "trimtab.reasons": failure.message})
        run.close("FAILED", time.time())
        outcome["run_id"] = run.id
    notify(config, outcome)
    return outcome


def conclude(execution: Execution, outcome: Record, wait: bool) -> Record:
    """Store the outcome and the report, and tell MLflow. With `wait`, an outage of MLflow is waited for."""
    histories = {stage: history_of(result["uri"]) for stage, result in outcome["stages"].items()}
    report = report_of(execution, outcome, histories)
    execution.store.storage.write(outcome["report"], report.encode())
    execution.write("outcome", outcome)

    def tell_mlflow() -> str:
        return mirror(execution, outcome, histories, report)

    try:
        outcome["run_id"] = retry_transient(tell_mlflow) if wait else tell_mlflow()
        execution.write("outcome", outcome)
    except TrimtabError as fault:
        if execution.config.name == execution.given.name:  # another config's trouble is for its own runs to tell
            log.warning("MLflow will get this run's results from the store when a later run ends. %s", fault)
    return outcome


def catch_up(execution: Execution) -> None:
    """Close the runs that ended while MLflow was down, or that were killed or terminated outright."""
    for other in execution.others_open():
        try:
            if other.read("begun") and (other.read("outcome") or other.was_killed() or execution.displaced(other)):
                conclude(other, other.read("outcome") or read_outcome(other, abandoned=True), wait=False)
        except TransientError as fault:
            log.warning("The earlier run %s could not be closed yet. %s", other.name, fault)
        except Exception as fault:  # whatever a dead run left behind, it must not fail this one, or the next
            log.warning("The earlier run %s left broken records, so it counts as failed. %s", other.name, fault)
            with suppress(TrimtabError), explained(other.given.tracking_uri):
                fail_if_running(other.given.tracking_uri, other.name)
                other.mark_logged()
