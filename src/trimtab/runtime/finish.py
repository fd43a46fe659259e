"""The exit handler: work out how the execution ended, write its report, and close its MLflow run."""

import json
import logging
import os
import time
import urllib.request
from contextlib import suppress

from trimtab.config.schema import Config
from trimtab.errors import Stopped, TransientError, TrimtabError
from trimtab.evaluation.report import render
from trimtab.redaction import redacted
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import retry_transient
from trimtab.runtime.mirror import history_of, mirror
from trimtab.stages.catalog import STAGES
from trimtab.tracking.run import Run
from trimtab.tracking.server import explained

log = logging.getLogger(__name__)

REPORT = "report.html"


def finish(execution: Execution) -> Record:
    config = execution.given
    try:
        # A server that took the start of the run is worth waiting for.
        outcome = retry_transient(
            lambda: _conclude(execution, _outcome(execution), wait=bool(execution.read("mlflow")))
        )
    except TrimtabError as fault:
        # Without the store, all that is left to say is that it failed.
        with suppress(TrimtabError), explained(config.tracking_uri):
            Run(config.tracking_uri, config.name, execution.name, time.time()).close("FAILED", time.time())
        failure = {"status": "FAILED", "verdict": "Failed in finish", "reasons": [redacted(str(fault))], "stages": {}}
        _notify(config, {"run_id": None, "execution": execution.name, "name": config.name} | failure)
        raise
    if outcome["run_id"]:
        _catch_up(execution)
    _notify(config, outcome)
    return outcome


def headline_metrics(outcome: Record) -> dict[str, float]:
    return {
        f"{STAGES[stage].prefix}/{name}": float(value)
        for stage in ("train-reward", "evaluate", "promote")
        for name, value in outcome["stages"].get(stage, {}).get("metrics", {}).items()
        if not name.endswith(("_low", "_high"))
    }


def _conclude(execution: Execution, outcome: Record, wait: bool) -> Record:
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


def _outcome(execution: Execution, killed: bool = False) -> Record:
    stages, results, failure = (execution.read("plan").get("stages"), execution.results(), execution.read("failure"))
    if not failure and not (stages and results.keys() >= stages.keys()):
        step = next((stage for stage in stages or () if stage not in results), "start")
        message = "It ended without a word: it was killed, lost its node, or ran out of time or memory."
        failure = {"step": step, "message": message, "exit_status": Stopped.exit_status if killed else 1}
    status = "FINISHED" if not failure else "KILLED" if failure["exit_status"] == Stopped.exit_status else "FAILED"
    verdict, reasons = _verdict(results, failure, status)
    return {
        "run_id": execution.read("mlflow").get("run_id"),
        "execution": execution.name,
        "name": execution.config.name,
        "status": status,
        "verdict": verdict,
        "reasons": reasons,
        "report": f"{execution.folder}/{REPORT}",
        "ended": time.time(),
        "stages": results,
    }


def _verdict(results: dict[str, Record], failure: Record, status: str) -> tuple[str, list[str]]:
    if failure:
        return f"{'Stopped' if status == 'KILLED' else 'Failed'} in {failure['step']}", [failure["message"]]
    if promote := results.get("promote"):
        word = "promoted" if promote["metrics"]["promoted"] else "not promoted"
        when = " in an earlier run" if promote["cached"] else ""
        return f"Version {promote['metrics']['version']} was {word}{when}", promote["reasons"]
    if evaluate := results.get("evaluate"):
        return "Tuned, with an alarm" if evaluate["reasons"] else "Tuned", evaluate["reasons"]
    return f"Ran until {list(results)[-1]}", []


def _catch_up(execution: Execution) -> None:
    """Close the runs that ended while MLflow was down, or that were killed outright."""
    for other in execution.others_open():
        try:
            if other.read("begun") and (other.read("outcome") or other.was_killed()):
                _conclude(other, other.read("outcome") or _outcome(other, killed=True), wait=False)
        except TrimtabError as fault:
            log.warning("The earlier run %s could not be closed. %s", other.name, fault)


def _notify(config: Config, outcome: Record) -> None:
    if not (webhook := (config.platform and config.platform.webhook) or os.environ.get("TRIMTAB_WEBHOOK")):
        return
    body = json.dumps(outcome | {"text": f"{outcome['name']}: {outcome['verdict']}"}).encode()

    def post() -> None:
        try:
            request = urllib.request.Request(webhook, body, {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=20).close()
        except Exception as error:
            status = getattr(error, "code", None)
            kind = TransientError if isinstance(error, OSError) and (status or 500) >= 500 else TrimtabError
            # The error's own words may hold the URL, which is a secret.
            raise kind(f"The webhook failed with {status or type(error).__name__}.") from None

    try:
        retry_transient(post)
    except TrimtabError as fault:
        log.warning("%s The run's outcome is not affected.", fault)
