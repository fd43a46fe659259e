"""A sweep shares stages, nests its runs, and sends one to the gate. `compare` pairs runs by prompt."""

import json
import re
from pathlib import Path
from statistics import fmean

import pytest

from tests.project import pairs, trimtab
from trimtab.config.grid import as_overrides, combinations
from trimtab.config.reading import read_override


def children(project, parent):
    return [run for run in project.runs() if run.data.tags.get("mlflow.parentRunId") == parent]


def versions(project):
    return project.mlflow.search_model_versions(f"name = '{project.config['name']}'")


def test_three_kl_coefficients_train_one_reward_model_and_gate_one_policy(project):
    project.set(data__preferences=project.write("pairs.jsonl", pairs(160)), promote={"samples": 32})
    project.set(policy={"method": "rloo", "steps": 3, "batch_size": 16, "learning_rate": 0.003})
    result = project("sweep", "--grid", "policy.kl_coef=[30, 0.01, 10]", "--json").json
    runs = result["runs"]
    assert [run["stages"]["train-reward"]["cached"] for run in runs] == [False, True, True]
    assert len({run["stages"]["tune-policy"]["uri"] for run in runs}) == 3

    rewards = [run["stages"]["evaluate"]["metrics"]["reward_raw"] for run in runs]
    best, worst = rewards.index(max(rewards)), rewards.index(min(rewards))
    assert [run["run_id"] for run in runs if "promote" in run["stages"]] == [result["best"]] == [runs[best]["run_id"]]
    assert len(versions(project)) == 1
    assert result["champion_changed"] == runs[best]["stages"]["promote"]["metrics"]["promoted"]
    assert result["champion"] == runs[best]["champion"]
    behind = result["differences"]["reward_raw"]
    assert behind[best] is None and behind[worst]["value"] == pytest.approx(min(rewards) - max(rewards), abs=0.05)

    names = [run.info.run_name for run in children(project, result["run_id"])]
    assert names == [f"policy.kl_coef={value}" for value in (30, 0.01, 10)]
    assert [run.info.run_id for run in children(project, result["best"])] == [runs[best]["gate_run_id"]]
    assert project.mlflow.get_run(result["run_id"]).info.status == "FINISHED"
    assert [file.path for file in project.mlflow.list_artifacts(result["run_id"])] == ["sweep.png"]
    assert Path(result["chart"]).read_bytes().startswith(b"\x89PNG")


def test_a_run_that_fails_or_breaks_a_limit_is_not_the_best(project):
    project.learning(steps=6, promote={"max_kl": 0.05, "samples": 16}, policy__max_token_kl=3)
    ended = project("sweep", "--grid", "policy.learning_rate=[5, 0.01, 1e-6]", "--json")
    failed, far, near = ended.json["runs"]
    assert failed["status"] == "FAILED" and "The run with policy.learning_rate=5 failed" in ended.err
    assert far["stages"]["evaluate"]["metrics"]["reward"] > near["stages"]["evaluate"]["metrics"]["reward"]
    assert ended.json["best"] == near["run_id"]


def test_runs_that_differ_by_noise_cannot_be_told_apart(project):
    project.learning(steps=6)
    assert "cannot be told apart" in project("sweep", "--grid", "policy.learning_rate=[1e-6, 2e-6]").out
    tuned, (still, other) = project.run(), [run.info.run_id[:8] for run in project.runs()[1:3]]

    def compare(*words):
        return trimtab("compare", *words, "--config", project.file)

    shown = compare(still, other).out
    assert f"{other} and {still} cannot be told apart" in shown and re.search(r"\nreward +\S+ \(\S+ to", shown)
    result = compare(still, tuned["run_id"], "--json").json
    nothing, gain = result["differences"]["reward_raw"]
    samples = Path(tuned["stages"]["evaluate"]["uri"], "samples.jsonl").read_text().splitlines()
    before, after = result["metrics"]["evaluate/reward_raw"]
    assert after == pytest.approx(fmean(json.loads(line)["reward_raw"] for line in samples))
    assert nothing is None and gain["distinguishable"] and 0 < gain["low"] < after - before < gain["high"]
    compare("%", still).refused("no run")


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["policy.kl_coef=0.1"], "a list"),
        (["policy.kl_coef=[0.1, -1]"], "policy.kl_coef is -1"),
        (["policy.klcoef=[1]"], "Did you mean kl_coef"),
        (["seed=[1]", "seed=[2]"], "twice"),
        (["store=[a, b]"], "share"),
        ([f"seed={list(range(20))}", f"policy.steps={list(range(1, 21))}"], "400 combinations"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(project, grid, message):
    project("sweep", *(word for axis in grid for word in ("--grid", axis))).refused(message)
    assert not (project.folder / "trimtab-store").exists()


def test_a_sweep_with_nothing_to_rank_by_is_refused(project):
    project.set(data={"texts": project.write("t.jsonl", [{"text": "we ate", "reward": 1}])}, reward={})
    project.set(policy={"method": "ilql"})("sweep", "--grid", "seed=[0, 1]").refused("Set evaluate.judge")


def test_a_grid_holds_any_yaml_values_and_gives_them_back():
    grid = combinations(["a.b=[{contains: 'x, é'}, null]", "c=[[1, 2], 'no', $x]"])
    assert len(grid) == 6 and grid[1] == {"a.b": {"contains": "x, é"}, "c": "no"}
    assert all(dict(map(read_override, as_overrides(each))) == each for each in grid)
