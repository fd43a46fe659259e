"""A release's models load and give the same text, and its champion can be challenged."""

import sys

import pytest

from tests.compatibility import programs
from tests.compatibility.comparing import assert_keeps_keys
from tests.project import trimtab

pytestmark = pytest.mark.slow

QRS = ["--qrs", "--acceptance", 0.5]


def same_lines(old, *words):
    lines = trimtab(*words).lines
    assert lines and lines == old.trimtab(*words).lines
    return lines


def registered(project, monkeypatch):
    """Return the URI of the project's registered model, and point MLflow at its registry."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", project.config["tracking_uri"])
    return f"models:/{project.config['name']}"


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(programs.PROMPTS))
    return tmp_path / "prompts.txt"


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("ppo", ["--best-of", 3]),
        ("ppo-lora-low-memory", ["--seed", 2, "--max-new-tokens", 9, "--temperature", 0.5]),
        ("rloo", QRS),
        ("ilql", ["--beta", 50]),
        ("dpg-offline", QRS),
        ("dpg-low-memory", QRS),
    ],
)
def test_generate_gives_the_same_text(old, old_run, prompts, case, flags):
    words = ("generate", old_run(case)[1]["tune-policy"]["uri"], prompts, "--samples", 8)
    assert same_lines(old, *words) != same_lines(old, *words, *flags)


@pytest.mark.parametrize("stage", ["train-reward", "normalize"])
def test_score_gives_the_same_scores(old, old_run, stage):
    project, stages = old_run("ppo")
    same_lines(old, "score", stages[stage]["uri"], project.folder / "texts.jsonl")


@pytest.mark.parametrize(("case", "options"), [("ppo", {"seed": 1, "temperature": 0.5}), ("ilql", {"beta": 50})])
def test_load_gives_the_same_text(old, old_run, case, options):
    uri = old_run(case)[1]["tune-policy"]["uri"]
    assert programs.generate(uri, [options]) == old.call(programs.generate, uri, [options])


def test_mlflow_serves_a_registered_model_in_a_program_that_has_imported_trimtab(old, old_run, monkeypatch):
    """MLflow then takes the loader that the model names from the current code, not from the model's own copy."""
    import mlflow

    project, stages = old_run("ppo")
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds the model's copy to it.
    served = mlflow.pyfunc.load_model(f"{registered(project, monkeypatch)}/1")
    prompts = [prompt for prompt in programs.PROMPTS for _ in range(4)]
    assert served.predict(prompts, {"seed": 0}) == old.call(programs.generate, stages["tune-policy"]["uri"], [])[0]


def test_a_champion_is_loaded_built_on_challenged_and_restored(old, project, prompts, monkeypatch):
    project.learning(steps=5, promote={"samples": 128}, evaluate__samples=16)
    first = old.trimtab("run", project.file, "--json").json
    champion = f"{registered(project, monkeypatch)}@champion"
    champions_lines = same_lines(old, "generate", champion, prompts, "--best-of", 2, "--config", project.file)
    assert programs.generate(champion, []) == old.call(programs.generate, champion, [])

    reward = {"scorer": {"reward_model": first["stages"]["normalize"]["uri"]}}
    child = [f"--set={each}" for each in (f"model={champion}", f"reward={reward}", "promote=null", "policy.steps=1")]
    assert old.trimtab("run", project.file, *child).status == 0
    assert project.rerun(*child) == []

    second = project.run("--set", "policy.steps=20")
    verdict = second["stages"]["promote"]["metrics"]
    assert (verdict["promoted"], verdict["version"], verdict["champion_version"]) == (True, 2, 1)
    assert_keeps_keys(second, first)
    restored = {"name": project.config["name"], "champion": 1, "rolled_back": 2}
    assert project("rollback", "--json").json.items() >= restored.items()
    assert trimtab("generate", champion, prompts, "--best-of", 2).lines == champions_lines

    compared = trimtab("compare", first["run_id"], second["run_id"], "--json").json
    assert compared["config"]["policy.steps"] == ["5", "20"]
