"""Tell a run's result who the champion is now. A stored artifact knows only who it was."""

import logging
from collections.abc import Mapping

from trimtab.errors import TransientError, TrimtabError
from trimtab.models.lineage import tuned_by
from trimtab.registry.client import Registry
from trimtab.registry.versions import number_of, standing
from trimtab.runtime.execution import Execution, Record
from trimtab.store.artifacts import Artifact
from trimtab.tracking.past_runs import find_run

log = logging.getLogger(__name__)

UNKNOWN = "MLflow did not answer, so it is not known whether this version is the champion now."
_HEADLINES = {
    "pending": "waits for approval",
    "rolled back": "was rolled back",
    "former champion": "is no longer the champion",
    "unknown": "met the gate in an earlier run",
}


def verdict_stands(execution: Execution, gate: str, inputs: Mapping[str, Artifact]) -> bool:
    """Return whether `promote` has nothing left to do. The registry may have been wiped, or a pass may have lapsed."""
    registry = _registry(execution)
    try:
        version, champion = registry.holding(inputs[tuned_by(inputs)].digest), number_of(registry.champion())
    except TransientError:
        return True  # nothing is new, so an outage is no reason to fail
    if not (version and (verdict := version.verdict(gate, champion))):
        return False
    return not (version.is_expired and version.is_unused(verdict))


def current_result(execution: Execution, promote: Artifact, cached: bool) -> Record:
    """Return the `metrics`, `reasons` and `state` of `promote`, as the registry has them now."""
    registry, made = _registry(execution), promote.manifest
    try:
        version, champion = (
            registry.holding(promote.input(tuned_by(made.inputs)).digest),
            number_of(registry.champion()),
        )
        run = find_run(registry.uri, registry.name, execution.name)
    except TransientError:
        if not cached:
            return {}
        log.warning(UNKNOWN)
        metrics = {name: value for name, value in made.metrics.items() if name != "champion"}
        unsure = dict.fromkeys(("promoted", "pending", "champion_changed"), False)  # a script should do nothing
        return {"metrics": metrics | unsure, "reasons": [UNKNOWN, *made.reasons], "state": "unknown"}
    assert version
    return standing(version, version.verdicts_of(made.key)[-1], champion, run and run.run_id)._asdict()


def look_up_champion(execution: Execution) -> Record:
    """Name the champion for a run that did not get as far as the gate."""
    try:
        return {"champion": number_of(_registry(execution).champion())} if execution.read("mlflow") else {}
    except TrimtabError:
        return {}


def describe(result: Record) -> str:
    """Return the run's one-line verdict, from the result of `promote`."""
    metrics, when = result["metrics"], " in an earlier run" if result["cached"] else ""
    plain = f"was {'promoted' if metrics['promoted'] else 'not promoted'}{when}"
    return f"Version {metrics['version']} {_HEADLINES.get(result.get('state', ''), plain)}"


def _registry(execution: Execution) -> Registry:
    return Registry(execution.given.tracking_uri, execution.begun["config"]["name"])
