"""A release's artifacts and checkpoints are still used, and training still gives the same weights."""

import json
from pathlib import Path

import pytest

from tests.compatibility.cases import CASES
from tests.compatibility.comparing import assert_keeps_keys, assert_same_metrics, assert_same_weights

pytestmark = pytest.mark.slow

TRAINING_STAGES = ("train-reward", "tune-policy")
STOPS = [("ppo", "train-reward"), ("ppo-lora-low-memory", "train-reward"), *((case, "tune-policy") for case in CASES)]


def elsewhere(project, folder):
    """Return the flags that give a run a store and a registered model of its own."""
    return "--set", f"store={folder / 'store'}", "--set", f"name={project.config['name']}-{folder.name}"


def test_the_release_writes_the_formats_that_its_line_names(release, old, old_run):
    _, stages = old_run("ppo")
    manifest = json.loads((Path(stages["tune-policy"]["uri"]) / ".manifest.json").read_text())
    assert manifest["format"] == release.artifact_format
    assert old.trimtab("schema").json["properties"]["version"]["default"] == release.config_version


@pytest.mark.parametrize("case", CASES)
def test_every_stage_is_found_cached(old_run, case):
    project, old_stages = old_run(case)
    stages = project.stages()
    assert [name for name, stage in stages.items() if not stage["cached"]] == []
    assert list(stages) == list(old_stages)
    for name, old_stage in old_stages.items():
        assert stages[name]["uri"] == old_stage["uri"]
        assert_same_metrics(stages[name], old_stage)


@pytest.mark.parametrize("case", CASES)
def test_an_empty_store_gives_the_same_weights_and_metrics(old_run, case, tmp_path):
    project, old_stages = old_run(case)
    stages = project.stages(*elsewhere(project, tmp_path))
    assert not any(stage["cached"] for stage in stages.values())
    for name, old_stage in old_stages.items():
        if name in TRAINING_STAGES:
            assert_same_weights(stages[name]["uri"], old_stage["uri"])
        if name != "promote":  # The gate now draws its own seed, and more samples.
            assert_same_metrics(stages[name], old_stage)
    assert_keeps_keys(stages, old_stages)


@pytest.mark.parametrize(("case", "stage"), STOPS)
def test_a_checkpoint_is_resumed_to_the_weights_of_an_undisturbed_run(old, old_run, case, stage, tmp_path):
    project, undisturbed = old_run(case)
    flags = (*elsewhere(project, tmp_path), "--until", stage)
    earlier = list(undisturbed)[: list(undisturbed).index(stage)]
    earlier_updates = undisturbed["train-reward"]["metrics"]["steps"] if "train-reward" in earlier else 0
    stopped = old.trimtab_until_stopped("run", project.file, *flags, updates=earlier_updates + 5)
    assert stopped.status == 143, stopped.err

    stages = project.stages(*flags)
    metrics, wanted = stages[stage]["metrics"], undisturbed[stage]["metrics"]
    assert [name for name in stages if stages[name]["cached"]] == earlier
    assert 0 < metrics["resumed_from"] < wanted["steps"]
    assert_same_weights(stages[stage]["uri"], undisturbed[stage]["uri"])
    assert_same_metrics(stages[stage], {"metrics": wanted | {"resumed_from": metrics["resumed_from"]}})
