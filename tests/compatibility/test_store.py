"""A release's store opens whole, and its configs still run there. Its work is made again, since some was wrong."""

import json
import shutil
from pathlib import Path

import pytest

from tests.compatibility.cases import CASES
from tests.compatibility.comparing import assert_keeps_keys, files_in
from trimtab.config.reading import read_config
from trimtab.runtime.mirror import history_of
from trimtab.stages.catalog import stages_of
from trimtab.store.artifacts import Artifact

pytestmark = pytest.mark.slow


def test_the_release_writes_the_formats_that_its_line_names(release, old, old_run):
    _, stages = old_run("ppo")
    manifest = json.loads((Path(stages["tune-policy"]["uri"]) / ".manifest.json").read_text())
    assert manifest["format"] == release.artifact_format
    assert old.trimtab("schema").json["properties"]["version"]["default"] == release.config_version


@pytest.mark.parametrize("case", CASES)
def test_every_artifact_and_run_record_opens_whole(old_run, case, tmp_path):
    project, stages = old_run(case)
    for stage in stages.values():
        artifact = Artifact.open(stage["uri"])
        assert artifact.manifest.metrics == stage["metrics"]
        assert any(artifact.fetch(tmp_path).iterdir())  # fetching checks each file's hash
        assert history_of(stage["uri"]).points
    runs = project("status", "--json").json["runs"]
    assert project.runs()[0].info.run_id in [run["run_id"] for run in runs if run["status"] == "FINISHED"]


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_never_ended_and_its_logged_config_are_read(old_run, case, tmp_path):
    project, stages = old_run(case)
    store = shutil.copytree(project.folder / "trimtab-store", tmp_path / "store")
    for outcome in store.glob("runs/*/outcome.json"):
        outcome.unlink()
    begun = min(store.glob("runs/*/begun.json"), key=lambda file: json.loads(file.read_text())["time"])
    record = json.loads(begun.read_text())
    begun.write_text(json.dumps(record | {"process": [*record["process"][:2], 0]}))  # its process is gone
    oldest = project("status", "--json", "--set", f"store={store}").json["runs"][-1]
    assert oldest["status"] == "FINISHED" and oldest["stage"] == list(stages)[-1]

    logged = project.mlflow.download_artifacts(project.runs()[0].info.run_id, "config.yaml", str(tmp_path))
    assert without_referee(case, stages_of(read_config(Path(logged)))) == list(stages)


def without_referee(case, stages):
    """DPO with a gate and no judge has gained a stage. See CHANGELOG.md."""
    return [stage for stage in stages if (case, stage) != ("chat", "train-reward")]


@pytest.mark.parametrize("case", CASES)
def test_its_config_runs_again_and_nothing_stored_is_reused_or_changed(old_run, case):
    project, old_stages = old_run(case)
    stored = files_in(project.folder / "trimtab-store")
    stages = project.stages("--set", f"name={project.config['name']}-again")  # other tests read its registry
    assert without_referee(case, stages) == list(old_stages)
    assert not {stage["uri"] for stage in stages.values()} & {stage["uri"] for stage in old_stages.values()}
    assert stored.items() <= files_in(project.folder / "trimtab-store").items()
    for name in old_stages.keys() - {"promote"}:  # which figures the gate gives depends on its verdict
        # A count of flawed rows is there only if there are any, and a plain row is no longer one.
        old = {key: value for key, value in old_stages[name]["metrics"].items() if not key.endswith("/plain")}
        assert_keeps_keys(stages[name]["metrics"], old)
