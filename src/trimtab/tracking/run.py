"""The MLflow run of one execution: write, find or delete it. Telling it the same thing twice changes nothing."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from trimtab.errors import InputError
from trimtab.tracking.server import (
    ARTIFACTS,
    connect,
    database_file,
    delete_artifacts,
    explained,
    has_code,
    is_absent,
    server_lists,
)

EXECUTION_TAG = "trimtab.execution"
RUN_TAG = "trimtab.run"  # on the traces that show its samples
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # else the UI opens on traces, not runs
_PROBE = ".probe"
LONGEST_VALUE = 5000  # of a parameter or a tag


class Run:
    def __init__(self, uri: str, experiment: str, execution: str, began: float) -> None:
        """Find the run by its execution's name, or create it."""
        self.uri, self.client = uri, connect(uri)
        experiment_id = self._experiment(uri, experiment)
        found = self.client.search_runs([experiment_id], f"tags.`{EXECUTION_TAG}` = '{execution}'")
        tags = {EXECUTION_TAG: execution}
        run = found[-1] if found else self.client.create_run(experiment_id, _ms(began), tags)
        self.info, self._first_tags = run.info, set(run.data.tags)
        self.id: str = self.info.run_id

    @property
    def writes_artifacts_locally(self) -> bool:
        """True if a server's artifact root is a plain path, which each client takes to mean its own disk."""
        return self.uri.startswith(("http://", "https://")) and self.info.artifact_uri.startswith(("/", "file:"))

    def require_shared_artifacts(self, same_disk_will_do: bool = False) -> None:
        """Fail if a model that is logged from here would be out of the server's reach."""
        if not self.writes_artifacts_locally:
            return
        if same_disk_will_do:
            with suppress(OSError):
                self.client.log_text(self.id, "", _PROBE)
            if _PROBE in server_lists(self.uri, self.id):
                return
        raise InputError(
            f"MLflow's artifact root for this experiment is the local path {self.info.artifact_uri}, so a promoted "
            "model would stay on the disk of the pod or computer that wrote it. Start the server with "
            "--artifacts-destination or an s3:// --default-artifact-root. An experiment keeps its root, so change "
            "`name` too."
        )

    def log_config(self, config: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        self.client.log_batch(self.id, params=[Param(*pair) for pair in _flattened(config)])

    def set_tags(self, tags: Mapping[str, object]) -> None:
        """An empty value removes the tag."""
        from mlflow.entities import RunTag

        for name in [name for name, value in tags.items() if not value and name in self._first_tags]:
            self.client.delete_tag(self.id, name)
        entries = [RunTag(name, str(value)[:LONGEST_VALUE]) for name, value in tags.items() if value]
        self.client.log_batch(self.id, tags=entries)

    def log_points(self, curves: Mapping[str, list[dict[str, Any]]]) -> None:
        """Log each prefix's points. MLflow drops a point that equals one it has in name, step, time and value."""
        from mlflow.entities import Metric

        metrics = [
            Metric(f"{prefix}/{name}", float(value), _ms(point["time"]), point["step"])
            for prefix, points in curves.items()
            for point in points
            for name, value in point["values"].items()
            if math.isfinite(value)
        ]
        self.client.log_batch(self.id, metrics=metrics)

    def log_tables(self, tables: Mapping[str, list[dict[str, Any]]]) -> None:
        """In the format of MLflow's `log_table`, which would append where this replaces."""
        for path, rows in tables.items():
            columns = list(dict.fromkeys(name for row in rows for name in row))
            data = [[_cell(row.get(name)) for name in columns] for row in rows]
            self.client.log_text(self.id, json.dumps({"columns": columns, "data": data}), path)
        listed = [{"path": path, "type": "table"} for path in tables]
        self.client.set_tag(self.id, "mlflow.loggedArtifacts", json.dumps(listed))

    def log_dataset(self, role: str, source: str, digest: str) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        kinds = {"s3://": "s3", "/": "local", "traces:/": "traces", "": "hugging_face"}
        kind = next(kind for start, kind in kinds.items() if source.startswith(start))
        dataset = Dataset(role, digest[:32], kind, json.dumps({"uri": source}))
        context = "evaluation" if role == "validation" else "training"
        tags = [InputTag("mlflow.data.context", context), InputTag("sha256", digest)]
        self.client.log_inputs(self.id, [DatasetInput(dataset, tags)])

    def reopen(self) -> None:
        self.set_tags(dict.fromkeys(("trimtab.verdict", "trimtab.reasons", "mlflow.note.content")))
        self.client.update_run(self.id, status="RUNNING")

    def close(self, status: str, ended: float) -> None:
        self.client.set_terminated(self.id, status, _ms(ended))

    def _experiment(self, uri: str, name: str) -> str:
        if not self.client.get_experiment_by_name(name):
            database = database_file(uri)
            try:
                location = database and database.with_name(ARTIFACTS).as_uri()
                self.client.create_experiment(name, location, _TRAINING_VIEW)
            except Exception as error:
                if not has_code(error, "RESOURCE_ALREADY_EXISTS"):
                    raise
        experiment = self.client.get_experiment_by_name(name)
        if experiment.lifecycle_stage == "deleted":
            raise InputError(
                f"The MLflow experiment {name!r} was deleted. Restore it (`mlflow experiments restore -x "
                f"{experiment.experiment_id}`), or rename it by changing `name` in the config."
            )
        return experiment.experiment_id


def fail_if_running(uri: str, execution: str) -> None:
    """Close the run of an execution of which only the name is known."""
    client = connect(uri)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    for run in client.search_runs(experiments, f"tags.`{EXECUTION_TAG}` = '{execution}' AND status = 'RUNNING'"):
        client.set_terminated(run.info.run_id, "FAILED")


def _flattened(values: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        name = above + re.sub(r"[^\w.-]", "_", key)
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{name}.")
        elif value is not None:
            yield name[:250], (value if isinstance(value, str) else json.dumps(value))[:LONGEST_VALUE]


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value


def _ms(seconds: float) -> int:
    return int(seconds * 1000)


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
    delete_texts(uri, run)
    if run.lifecycle_stage == "active":
        with explained(uri):
            connect(uri).delete_run(run.run_id)


def datasets_of(uri: str, run_id: str) -> dict[str, str]:
    """Return the digest of each source that a run read, by its name."""
    with explained(uri):
        inputs = connect(uri).get_run(run_id).inputs.dataset_inputs
    return {each.dataset.name: tag.value for each in inputs for tag in each.tags if tag.key == "sha256"}


def delete_texts(uri: str, run: Any, but: str | None = None) -> None:
    """Delete all of a run that can quote its data: its sample traces, and its files `but` one folder."""
    with explained(uri):
        client, condition = connect(uri), f"tags.`{RUN_TAG}` = '{run.run_id}'"
        traces = client.search_traces(locations=[run.experiment_id], filter_string=condition, include_spans=False)
        if traces:
            client.delete_traces(run.experiment_id, trace_ids=[trace.info.trace_id for trace in traces])
        paths = [entry.path for entry in client.list_artifacts(run.run_id) if entry.path != but] if but else [None]
    for path in paths:
        delete_artifacts(run.artifact_uri, uri, path)
