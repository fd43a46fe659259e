"""The exit handler: store the outcome and the report, close the MLflow run, and call the webhook."""

import html
import logging
import time
from contextlib import suppress

from trimtab.errors import InputError, TransientError, TrimtabError
from trimtab.evaluation.report import Drawn, draw, render
from trimtab.runtime.cleaning import apply_retention
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import Failure, retry_transient
from trimtab.runtime.mirror import history_of, mirror
from trimtab.runtime.outcome import in_words, make_outcome, read_outcome
from trimtab.runtime.reuse import release_news
from trimtab.runtime.webhook import notify, webhook_of
from trimtab.store.hashing import digest
from trimtab.store.storage import storage_for
from trimtab.tracking.history import History
from trimtab.tracking.run import Run, fail_if_running
from trimtab.tracking.server import explained
from trimtab.versions import __version__, from_json, to_json

log = logging.getLogger(__name__)


def finish(execution: Execution) -> Record:
    try:
        retry_transient(execution.claim_webhook)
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


def close_abandoned(execution: Execution) -> Record:
    """Do what is left of the exit handler's work for a run that is over, and return its outcome."""
    # Another config may have another webhook, and a laptop has none of the cluster's. The call is then left open.
    has_its_webhook = execution.config.name == execution.given.name and webhook_of(execution.given)
    calls = has_its_webhook and execution.owes_webhook and execution.claim_webhook()
    if not (outcome := execution.read("outcome")):
        execution.write("abandoned", {"time": time.time()})
    elif not calls:
        return outcome
    outcome = conclude(execution, outcome or read_outcome(execution, abandoned=True), wait=False)
    if calls:
        notify(execution.given, outcome)
    return outcome


def conclude(execution: Execution, outcome: Record, wait: bool) -> Record:
    """Store the outcome and the report, and tell MLflow. With `wait`, an outage of MLflow is waited for."""
    histories = {stage: history_of(result["uri"]) for stage, result in outcome["stages"].items()}
    report = report_of(execution, outcome, histories)
    execution.store.storage.write(outcome["report"], report.encode())
    execution.write("outcome", outcome)

    def tell_mlflow() -> str:
        if execution.read("abandoned"):
            release_news(execution)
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
            if not other.read("begun"):
                continue
            if other.is_closed:
                conclude(other, other.read("outcome"), wait=False)
            elif execution.displaced(other) or other.was_killed():
                close_abandoned(other)
        except TransientError as fault:
            log.warning("The earlier run %s could not be closed yet. %s", other.name, fault)
        except Exception as fault:  # whatever a dead run left behind, it must not fail this one, or the next
            log.warning("The earlier run %s left broken records, so it counts as failed. %s", other.name, fault)
            with suppress(TrimtabError), explained(other.given.tracking_uri):
                fail_if_running(other.given.tracking_uri, other.name)
                other.mark_logged()


def report_of(execution: Execution, outcome: Record, histories: dict[str, History]) -> str:
    """Return the report, or just the verdict if it cannot be made. The run must be closed either way."""
    config = execution.recorded_config
    try:
        return render(outcome, histories, config, _charts(outcome, histories, config))
    except TransientError:
        raise
    except Exception as error:
        log.warning("The report of %s holds only its verdict, since making it raised %r.", execution.name, error)
        return f'<!doctype html><meta charset="utf-8"><p>{html.escape(in_words(outcome))}</p>'


def _charts(outcome: Record, histories: dict[str, History], config: Record) -> Drawn:
    """Drawing takes longer than all else in a run with nothing to do, so charts are kept beside the last artifact."""
    if not (artifacts := [result["uri"] for result in outcome["stages"].values()]):
        return draw(outcome, histories, config)
    uri = f"{artifacts[-1].rpartition('/')[0]}/charts-{digest([__version__, artifacts])[:16]}.json"
    if stored := storage_for(uri).read(uri):
        with suppress(InputError):  # a damaged file is replaced
            return from_json(stored, uri)["charts"]
    charts = draw(outcome, histories, config)
    storage_for(uri).write(uri, to_json({"charts": charts}))
    return charts
