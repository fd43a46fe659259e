"""Whether a stored artifact can stand in for running its stage, and what its result says today.

That of `promote` knows only who the champion was, so the registry is asked who it is now.
"""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress

from trimtab.config.schema import Config
from trimtab.errors import InputError, TransientError, TrimtabError
from trimtab.models.lineage import tuned_by
from trimtab.registry.champion_log import ChampionLog
from trimtab.registry.client import Registry
from trimtab.registry.versions import number_of, standing
from trimtab.runtime.execution import Execution, Record
from trimtab.store.artifacts import Artifact
from trimtab.tracking.run import find_run

log = logging.getLogger(__name__)

UNKNOWN = "MLflow did not answer, so it is not known whether this version is the champion now."
_HEADLINES = {
    "pending": "waits for approval",
    "rolled back": "was rolled back",
    "former champion": "is no longer the champion",
    "unknown": "met the gate in an earlier run",
}


def reusable(execution: Execution, stage: str, key: str, inputs: Mapping[str, Artifact]) -> Artifact | None:
    if not (artifact := execution.store.find(stage, key)):
        return None
    # An input that was deleted and rebuilt has its old key, but on a GPU maybe not its old weights.
    made_from = {name: uri.rpartition("/")[2] for name, uri in artifact.manifest.inputs.items()}
    same = all(made_from[name] == new.manifest.attempt or new.manifest.narrow_keys for name, new in inputs.items())
    if same and (stage != "promote" or verdict_stands(execution, key, inputs)):
        return artifact
    execution.store.forget(stage, key)
    return None


def accuracy_fault(config: Config, artifact: Artifact) -> InputError | None:
    """Outside the stage's key, so that lowering the bar does not train the model again."""
    least = config.reward.min_accuracy or 0
    if artifact.manifest.stage != "train-reward" or (accuracy := artifact.manifest.metrics.get("accuracy", 0)) >= least:
        return None
    return InputError(
        f"The reward model's validation accuracy is {accuracy:.3f}, below reward.min_accuracy ({least:g}), so "
        "nothing was tuned. Check the labels, add comparisons, or lower the limit."
    )


def record_result(execution: Execution, artifact: Artifact, cached: bool, seconds: float) -> None:
    made = artifact.manifest
    if cached and execution.read(made.stage):
        return
    result = {"uri": artifact.uri, "cached": cached, "seconds": seconds, "metrics": made.metrics}
    result |= {"warnings": made.warnings, "reasons": made.reasons}
    if made.stage == "promote":
        result |= current_result(execution, artifact, cached)
    execution.write(made.stage, result | {"ended": time.time()})


def verdict_stands(execution: Execution, gate: str, inputs: Mapping[str, Artifact]) -> bool:
    """Return whether `promote` has nothing left to do. The registry may have been wiped, or a pass may have lapsed."""
    registry = _registry(execution)
    try:
        version, champion = registry.holding(inputs[tuned_by(inputs)].digest), number_of(registry.champion())
    except TransientError:
        return True  # nothing is new, so an outage is no reason to fail
    if not (version and (verdict := version.verdict(gate, champion))):
        return False
    return not (version.is_expired and version.has_unapplied_pass(verdict))


def current_result(execution: Execution, promote: Artifact, cached: bool) -> Record:
    """Return the `metrics`, `reasons` and `state` of `promote`, as the registry has them now."""
    registry, made = _registry(execution), promote.manifest
    try:
        version, champion = (
            registry.holding(promote.input(tuned_by(made.inputs)).digest),
            number_of(registry.champion()),
        )
        run = find_run(registry.uri, registry.name, execution.name)
        has_news = bool(run and ChampionLog(registry, execution.store).claim_news(run.run_id, champion))
    except TransientError:
        if not cached:
            return {}
        log.warning(UNKNOWN)
        metrics = {name: value for name, value in made.metrics.items() if name != "champion"}
        unsure = dict.fromkeys(("promoted", "pending", "champion_changed"), False)  # a script should do nothing
        return {"metrics": metrics | unsure, "reasons": [UNKNOWN, *made.reasons], "state": "unknown"}
    assert version
    return standing(version, version.verdicts_of(made.key)[-1], champion, has_news)._asdict()


def release_unheard_news(execution: Execution) -> None:
    """A run that died between its gate and its end has told nobody of its promotion, so a later run must."""
    for other in execution.others_open():
        with suppress(TrimtabError):  # `finish` deals with broken records
            is_silent = other.read("begun") and (other.read("abandoned") or not other.read("outcome"))
            if is_silent and (execution.displaced(other) or other.was_killed()):
                release_news(other)


def release_news(dead: Execution) -> None:
    if run_id := dead.read("mlflow").get("run_id"):
        ChampionLog(_registry(dead), dead.store).release_news(run_id)


def look_up_champion(execution: Execution, tells_news: bool) -> Record:
    """Name the champion for a run without a gate. With `tells_news`, it reports a promotion that nobody has."""
    if not (run_id := execution.read("mlflow").get("run_id")):
        return {}
    registry = _registry(execution)
    try:
        champion = number_of(registry.champion())
        has_news = tells_news and champion and ChampionLog(registry, execution.store).claim_news(run_id, champion)
    except TrimtabError:
        return {}
    return {"champion": champion, "champion_changed": bool(has_news)}


def describe(result: Record) -> str:
    """Return the run's one-line verdict, from the result of `promote`."""
    metrics, when = result["metrics"], " in an earlier run" if result["cached"] else ""
    plain = f"was {'promoted' if metrics['promoted'] else 'not promoted'}{when}"
    return f"Version {metrics['version']} {_HEADLINES.get(result.get('state', ''), plain)}"


def _registry(execution: Execution) -> Registry:
    return Registry(execution.given.tracking_uri, execution.begun["config"]["name"])
