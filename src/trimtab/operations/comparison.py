"""Runs side by side: the config keys that differ, the results, and whether those can be told apart."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trimtab.errors import InputError, TrimtabError
from trimtab.evaluation.scores import paired_difference, read_scores
from trimtab.redaction import redacted
from trimtab.tracking.server import connect, database_file, explained, has_code

log = logging.getLogger(__name__)

RUN_ID_LENGTH = 32


def compare(uri: str, run_ids: Sequence[str]) -> dict[str, Any]:
    """Every list has one entry a run, which is null where the run has no such key. Differences are from the first."""
    runs = [_find(uri, run_id) for run_id in run_ids]
    config = _side_by_side([run.data.params for run in runs])
    metrics = _side_by_side([run.data.metrics for run in runs])
    evaluations = [_evaluation(run) for run in runs]
    return {
        "runs": [{"run_id": run.info.run_id, "name": run.info.run_name, "status": run.info.status} for run in runs],
        "config": {key: values for key, values in config.items() if len(set(values)) > 1},
        "data": _side_by_side([{i.dataset.name: i.dataset.digest for i in run.inputs.dataset_inputs} for run in runs]),
        "metrics": {name: values for name, values in metrics.items() if not name.startswith("system/")},
        "differences": differences(evaluations, 0, [*shared_scores([_scorers(run) for run in runs]), "kl", "length"]),
    }


def differences(evaluations: Sequence[list[dict[str, Any]]], baseline: int, names: Iterable[str]) -> dict[str, Any]:
    """Return each run's scores minus the baseline's, paired by prompt, with 95 % intervals."""

    def difference(run: int, name: str) -> dict[str, Any] | None:
        estimate = run != baseline and paired_difference(evaluations[run], evaluations[baseline], name)
        return estimate._asdict() | {"distinguishable": not estimate.low <= 0 <= estimate.high} if estimate else None

    found = {name: [difference(run, name) for run in range(len(evaluations))] for name in names}
    return {name: values for name, values in found.items() if any(values)}


def shared_scores(scorers: Sequence[Mapping[str, object]]) -> list[str]:
    """Return the scores that mean the same in every run. `scorers` says, for each run, what gave each score."""
    return [name for name in scorers[0] if all(each[name] == scorers[0][name] for each in scorers)]


def _scorers(run: Any) -> dict[str, object]:
    def settings(section: str) -> dict[str, str]:
        return {key: value for key, value in run.data.params.items() if key.startswith(section)}

    reward = run.data.tags.get("trimtab.uri.train-reward") or settings("reward.scorer")
    return {"judge": settings("evaluate.judge"), "reward_raw": reward}


def _evaluation(run: Any) -> list[dict[str, Any]]:
    try:
        return read_scores(uri) if (uri := run.data.tags.get("trimtab.uri.evaluate")) else []
    except TrimtabError as error:
        log.warning("The run %s has no paired differences, as its samples cannot be read. %s", run.info.run_id, error)
        return []


def _side_by_side(columns: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [column.get(key) for column in columns] for key in sorted(set().union(*columns))}


def _find(uri: str, run_id: str) -> Any:
    """Return the run with this id, or the only one whose id starts so."""
    missing = InputError(
        f"There is no run {run_id} in {redacted(uri)}. Check the id, or pass --config or --tracking-uri."
    )
    if not re.fullmatch(r"[0-9a-f]+", run_id) or ((database := database_file(uri)) and not database.exists()):
        raise missing
    with explained(uri):
        client = connect(uri)
        if len(run_id) < RUN_ID_LENGTH:
            experiments = [experiment.experiment_id for experiment in client.search_experiments()]
            found = client.search_runs(experiments, f"attributes.run_id LIKE '{run_id}%'", max_results=2)
            if len(found) > 1:
                raise InputError(f"Several runs' ids start with {run_id}. Give more of the id.")
            run_id = found[0].info.run_id if found else run_id
        try:
            return client.get_run(run_id)
        except Exception as error:
            if has_code(error, "RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise missing from None
            raise
