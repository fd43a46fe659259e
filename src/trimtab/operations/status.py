"""What is serving, since when and why, what waits, and how the last runs went."""

import logging
from dataclasses import asdict

from trimtab.config.schema import Config
from trimtab.errors import TrimtabError
from trimtab.registry.client import Registry
from trimtab.registry.versions import Change, Version, number_of, state_of
from trimtab.runtime.execution import Execution, Record, executions
from trimtab.runtime.finish import close_abandoned
from trimtab.runtime.outcome import read_outcome

log = logging.getLogger(__name__)


def status(config: Config, runs: int) -> Record:
    """Return the state of the config's model, with its last `runs` runs. Every list is newest first."""
    registry = Registry(config.tracking_uri, config.name)
    champion, versions = registry.champion(), registry.versions()[::-1]
    changes = sorted({change for version in versions for change in version.changes}, key=lambda change: -change.time)
    pending = [version.number for version in versions if state_of(version, number_of(champion)) == "pending"]
    own = [execution for execution in executions(config) if execution.begun["config"]["name"] == config.name]
    recent = [_run(execution) for execution in own[:runs]]
    if not versions and any(run["version"] for run in recent):
        log.warning("This MLflow has none of the versions that these runs registered. Check tracking_uri.")
    return {
        "name": config.name,
        "champion": champion and champion.number,
        **_reign(champion, changes[0] if changes else None),
        "pending": pending[0] if pending else None,
        "versions": [_version(version, number_of(champion)) for version in versions],
        "changes": [asdict(change) for change in changes],
        "runs": recent,
    }


def _reign(champion: Version | None, last: Change | None) -> Record:
    """Return since when the champion has held the alias, and why."""
    if last and last.champion != number_of(champion):
        return {"since": None, "why": ["The alias was moved by hand."]}
    passes = [verdict for verdict in champion.verdicts if verdict.passed] if champion else []
    if not last:  # the earliest registries have no record of changes
        return {"since": None, "why": passes[0].reasons if passes else []}
    deed = {"approved": ["A person approved it."], "rolled back": [f"Version {last.previous} was rolled back."]}
    reasons = [reason for verdict in passes if verdict.name == last.verdict for reason in verdict.reasons]
    return {"since": last.time, "why": deed.get(last.kind, []) + reasons}


def _version(version: Version, champion: int) -> Record:
    verdicts = [
        {"time": verdict.time or None, "passed": verdict.passed, "rival": verdict.rival, "reasons": verdict.reasons}
        for verdict in version.verdicts[::-1]
    ]
    return {
        "version": version.number,
        "state": state_of(version, champion),
        "expired": version.is_expired,
        "created": version.created,
        "run_id": version.run_id,
        "verdicts": verdicts,
    }


def _run(execution: Execution) -> Record:
    """Summarise a run. Its `stage` is the one that it is in, that it failed in, or that it ended with."""
    outcome = execution.read("outcome")
    if not execution.is_closed and execution.was_killed():
        try:
            outcome = close_abandoned(execution)
        except TrimtabError:  # this user may only read the store
            outcome = outcome or read_outcome(execution, abandoned=True) | {"ended": None, "report": None}
    stages, done = list(execution.read("plan").get("stages") or ["start"]), execution.results()
    stage = execution.read("failure").get("step") or next((name for name in stages if name not in done), stages[-1])
    outcome = outcome or {"status": "RUNNING", "verdict": f"Running {stage}", "reasons": []}
    return {
        "run_id": outcome.get("run_id") or execution.read("mlflow").get("run_id"),
        "execution": execution.name,
        "began": execution.begun["time"],
        "stage": stage,
        "version": done.get("promote", {}).get("metrics", {}).get("version"),
        **{key: outcome.get(key) for key in ("status", "verdict", "reasons", "ended", "report")},
    }
