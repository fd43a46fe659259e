"""The record of how an execution ended. It is the result of `trimtab run`, and the body of the webhook."""

import time

from trimtab.errors import Stopped
from trimtab.runtime.causes import argo_failures, cause
from trimtab.runtime.champion import describe, look_up_champion
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import Failure
from trimtab.runtime.learning import has_learned, why_nothing
from trimtab.stages.catalog import STAGES

REPORT = "report.html"
SILENT = "It ended without a word: it was killed, lost its node, or ran out of time or memory."
ABANDONED = "Its run was terminated or deleted, so its exit handler never ran."


def make_outcome(
    name: str,
    execution: str,
    results: dict[str, Record],
    failure: Failure | None,
    run_id: str | None = None,
    report: str | None = None,
) -> Record:
    status = "FINISHED" if not failure else "KILLED" if failure.exit_status == Stopped.exit_status else "FAILED"
    verdict, reasons = _verdict(results, failure, status)
    gate = results.get("promote", {}).get("metrics", {})
    return {
        "run_id": run_id,
        "execution": execution,
        "name": name,
        "status": status,
        "verdict": verdict,
        "reasons": reasons,
        "champion": gate.get("champion"),
        "champion_changed": gate.get("champion_changed", False),
        "learned": None if failure else has_learned(results),
        "plan": {},
        "warnings": [],  # those of no single stage
        "report": report,
        "ended": time.time(),
        "stages": results,
    } | ({"exit_status": failure.exit_status} if failure else {})


def read_outcome(execution: Execution, abandoned: bool = False) -> Record:
    """Work out the outcome from the execution's records. `abandoned` is for another run that has no exit handler."""
    stages, results, recorded = execution.read("plan").get("stages"), execution.results(), execution.read("failure")
    failure = Failure(**recorded) if recorded else None
    if failure or not (stages and results.keys() >= stages.keys()):
        step = failure.step if failure else next((stage for stage in stages or () if stage not in results), "start")
        if abandoned:
            failure = failure or Failure(step, SILENT if execution.is_local else ABANDONED, Stopped.exit_status)
        elif platform := execution.config.platform:
            failure = cause(step, failure, argo_failures(), platform)
        failure = failure or Failure(step, SILENT, 1)
    run_id, report = execution.read("mlflow").get("run_id"), f"{execution.folder}/{REPORT}"
    outcome = make_outcome(execution.config.name, execution.name, results, failure, run_id, report)
    outcome["plan"] = execution.choices
    if not failure:
        outcome["reasons"] = [*outcome["reasons"], *why_nothing(execution.config, results)]
    return outcome | execution.read("advice") | ({} if "promote" in results else look_up_champion(execution))


def in_words(outcome: Record) -> str:
    return " ".join([f"{outcome['verdict']}.", *outcome["reasons"]])


def headline_metrics(outcome: Record) -> dict[str, float]:
    return {
        f"{STAGES[stage].prefix}/{name}": float(value)
        for stage in ("train-reward", "evaluate", "promote")
        for name, value in outcome["stages"].get(stage, {}).get("metrics", {}).items()
        if not name.endswith(("_low", "_high"))
    }


def _verdict(results: dict[str, Record], failure: Failure | None, status: str) -> tuple[str, list[str]]:
    if failure:
        return f"{'Stopped' if status == 'KILLED' else 'Failed'} in {failure.step}", [failure.message]
    if promote := results.get("promote"):
        return describe(promote), promote["reasons"]
    if evaluate := results.get("evaluate"):
        if evaluate["reasons"]:
            return "Tuned, with an alarm", evaluate["reasons"]
        return "Tuned, but learned nothing" if has_learned(results) is False else "Tuned", []
    return f"Ran until {list(results)[-1]}", []
