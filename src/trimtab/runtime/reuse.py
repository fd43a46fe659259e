"""Whether a stored artifact can stand in for running its stage."""

import time
from collections.abc import Mapping

from trimtab.config.schema import Config
from trimtab.errors import InputError
from trimtab.runtime.champion import current_result, verdict_stands
from trimtab.runtime.execution import Execution
from trimtab.store.artifacts import Artifact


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
    if artifact.manifest.stage != "train-reward" or (accuracy := artifact.manifest.metrics["accuracy"]) >= least:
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
