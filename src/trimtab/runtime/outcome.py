"""The record of how an execution ended. It is the result of `trimtab run`, and the body of the webhook."""

import base64
import json
import os
import re
import time

from trimtab.config.platform import Platform
from trimtab.errors import Stopped
from trimtab.preflight.news import in_sentences
from trimtab.redaction import redacted
from trimtab.runtime import pod_environment
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import Failure
from trimtab.runtime.learning import has_learned, why_nothing
from trimtab.runtime.reuse import describe, look_up_champion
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
    if abandoned and "promote" in results:  # nobody heard this run, so another one reports its promotion
        results["promote"]["metrics"]["champion_changed"] = False
    if failure or stages is None or not results.keys() >= stages.keys():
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
    if account := execution.read("plan").get("start"):
        outcome |= {"start": account, "reasons": [*outcome["reasons"], *in_sentences(account)]}
    champion = {} if "promote" in results else look_up_champion(execution, tells_news=stages == {} and not abandoned)
    return outcome | execution.read("advice") | champion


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
    return f"Ran until {list(results)[-1]}" if results else "Nothing is new", []


def argo_failures() -> list[Record]:
    """Return the workflow's failed nodes, oldest first. Outside Argo's exit handler there are none."""
    if not (encoded := os.environ.get(pod_environment.FAILURES)):
        return []
    nodes = json.loads(base64.b64decode(encoded))
    nodes = json.loads(nodes) if isinstance(nodes, str) else nodes  # Argo quotes the JSON once more
    return sorted(nodes or [], key=lambda node: node["finishedAt"] or "")


def cause(step: str, own: Failure | None, nodes: list[Record], platform: Platform) -> Failure | None:
    """Return why `step` did not end. `own` is what its last pod recorded, which stands unless Argo knows better."""
    if any(node["message"].startswith(("workflow shutdown with strategy", "Stopped with strategy")) for node in nodes):
        return Failure(step, "The workflow was stopped by hand. The next run goes on from there.", Stopped.exit_status)
    for node in nodes:
        trial, _, tried = node["templateName"].partition("-")
        if trial in ("schedule", "pull") and node["displayName"] == node["templateName"] and tried == step:
            return Failure(step, never_started(trial, step, platform), 1)

    attempts = [node["message"] for node in nodes if re.fullmatch(rf"{step}\(\d+\)", node["displayName"])]
    last = redacted(attempts[-1]) if attempts else ""
    if re.match(r"(\w+: )?OOMKilled", last):  # what follows the exit code is the step's own text
        remedy = f"Raise platform.stages.{step}.memory, or lower micro_batch_tokens or generation.batch_size."
        return Failure(step, f"Its pod ran out of memory (OOMKilled). {remedy}", 1)
    if "deadline" in last and (not own or own.exit_status == Stopped.exit_status):
        return Failure(step, f"It ran out of time. Raise platform.stages.{step}.timeout. Argo says: {last}", 1)
    return own or (Failure(step, f"Its pod failed. Argo says: {last}", 1) if last else None)


def never_started(trial: str, step: str, platform: Platform) -> str:
    own = platform.stages.get(step)
    if trial == "pull":
        image = (own and own.image) or platform.image
        return (
            f"Its image {image} could not be pulled within platform.pending_timeout. "
            "Check the image's name and platform.image_pull_secrets."
        )
    return (
        "Its pod could not be scheduled within platform.pending_timeout. Check that a node and the namespace's quota "
        "have room for its gpus, cpu, memory and disk, and check its node_selector and tolerations."
    )
