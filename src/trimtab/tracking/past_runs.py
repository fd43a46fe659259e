"""Find and delete the MLflow run of an earlier execution."""

from typing import Any

from trimtab.tracking.run import EXECUTION_TAG
from trimtab.tracking.server import connect, delete_artifacts, explained, is_absent


def find_run(uri: str, experiment: str, execution: str) -> Any | None:
    """Return the run's `info`, even if it is marked as deleted. Looking creates nothing."""
    if is_absent(uri):
        return None
    with explained(uri):
        client = connect(uri)
        from mlflow.entities import ViewType

        if not (found := client.get_experiment_by_name(experiment)):
            return None
        runs = client.search_runs([found.experiment_id], f"tags.`{EXECUTION_TAG}` = '{execution}'", ViewType.ALL)
    return runs[-1].info if runs else None


def delete_run(uri: str, run: Any) -> None:
    """Delete the run's files, and mark it as deleted. Only `mlflow gc` can drop its rows from the database."""
    delete_artifacts(run.artifact_uri, uri)
    if run.lifecycle_stage == "active":
        with explained(uri):
            connect(uri).delete_run(run.run_id)
