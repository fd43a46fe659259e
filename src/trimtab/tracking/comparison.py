"""Runs side by side: the config keys that differ, and the results."""

from collections.abc import Sequence
from typing import Any

from trimtab.errors import InputError
from trimtab.redaction import redacted
from trimtab.tracking.server import connect, database_file, explained, has_code


def compare(uri: str, run_ids: Sequence[str]) -> dict[str, Any]:
    """Every list has one entry a run, which is null where the run has no such key."""
    runs = [_get(uri, run_id) for run_id in run_ids]
    config = _side_by_side([run.data.params for run in runs])
    metrics = _side_by_side([run.data.metrics for run in runs])
    return {
        "runs": [{"run_id": run.info.run_id, "name": run.info.run_name, "status": run.info.status} for run in runs],
        "config": {key: values for key, values in config.items() if len(set(values)) > 1},
        "data": _side_by_side([{i.dataset.name: i.dataset.digest for i in run.inputs.dataset_inputs} for run in runs]),
        "metrics": {name: values for name, values in metrics.items() if not name.startswith("system/")},
    }


def _side_by_side(columns: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [column.get(key) for column in columns] for key in sorted(set().union(*columns))}


def _get(uri: str, run_id: str) -> Any:
    missing = InputError(
        f"There is no run {run_id} in {redacted(uri)}. Check the id, or pass --config or --tracking-uri."
    )
    if (database := database_file(uri)) and not database.exists():
        raise missing
    with explained(uri):
        try:
            return connect(uri).get_run(run_id)
        except Exception as error:
            if has_code(error, "RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise missing from None
            raise
