"""A release's models load and give the same text, and its champion can be challenged."""

import sys

import pytest

from tests.compatibility import programs
from tests.compatibility.cases import CASES
from tests.compatibility.comparing import assert_keeps_keys
from tests.project import trimtab
from trimtab.models.lineage import tuned_by

pytestmark = pytest.mark.slow

QRS = ["--qrs", "--acceptance", 0.5]
GREEDY = ["--temperature", 0, "--max-new-tokens", 6]


def same_lines(old, *words):
    """Greedy text follows from the weights and the prompt's format alone."""
    lines = trimtab(*words, *GREEDY).lines
    assert lines and lines == old.trimtab(*words, *GREEDY).lines
    return lines


def registered(project, monkeypatch):
    """Return the URI of the project's registered model, and point MLflow at its registry."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", project.config["tracking_uri"])
    return f"models:/{project.config['name']}"


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(programs.PROMPTS))
    return tmp_path / "prompts.txt"


@pytest.mark.parametrize("case", CASES)
def test_generate_gives_the_same_text(old, old_run, prompts, case):
    _, stages = old_run(case)
    same_lines(old, "generate", stages[tuned_by(stages)]["uri"], prompts)


@pytest.mark.parametrize(("case", "flags"), [("ppo", ["--best-of", 3]), ("rloo", QRS), ("dpg", QRS)])
def test_a_model_still_has_its_reward_and_its_target(old_run, prompts, case, flags):
    words = ("generate", old_run(case)[1]["tune-policy"]["uri"], prompts, "--samples", 8)
    plain, guided = trimtab(*words).lines, trimtab(*words, *flags).lines
    assert len(plain) == len(guided) == 16 and plain != guided


@pytest.mark.parametrize("stage", ["train-reward", "normalize"])
def test_score_gives_the_same_scores(old, old_run, stage):
    project, stages = old_run("ppo")
    words = ("score", stages[stage]["uri"], project.folder / "texts.jsonl")
    scores, old_scores = ([line["score"] for line in run(*words).lines] for run in (trimtab, old.trimtab))
    assert scores and scores == pytest.approx(old_scores, abs=1e-4)


def test_load_keeps_the_steering_heads(old, old_run):
    uri, options = old_run("ilql")[1]["tune-policy"]["uri"], [{"beta": 0}, {"beta": 50}]
    plain, steered = programs.generate(uri, options)
    assert plain != steered and [plain, steered] == old.call(programs.generate, uri, options)


@pytest.mark.parametrize("case", ["ppo", "adapter"])
def test_mlflow_serves_a_registered_model_in_a_program_that_has_imported_trimtab(old, old_run, monkeypatch, case):
    """MLflow then takes the loader that the model names from the current code, not from the model's own copy."""
    import mlflow

    project, stages = old_run(case)
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds the model's copy to it.
    served = mlflow.pyfunc.load_model(f"{registered(project, monkeypatch)}/1")
    [wanted] = old.call(programs.generate, stages["tune-policy"]["uri"], [{}])
    assert served.predict(programs.PROMPTS, {"temperature": 0.0}) == wanted


def test_a_line_of_champions_is_read_built_on_challenged_and_restored(old, project, prompts, monkeypatch):
    project.learning(steps=3, promote={"samples": 128}, evaluate__samples=16)
    first, second = (old.trimtab("run", project.file, "--json", f"--set=policy.steps={n}").json for n in (3, 8))
    champion = f"{registered(project, monkeypatch)}@champion"
    champions_lines = same_lines(old, "generate", champion, prompts, "--config", project.file)
    status = project("status", "--json").json
    assert (status["champion"], [run["run_id"] for run in status["runs"]]) == (2, [second["run_id"], first["run_id"]])

    reward = {"scorer": {"reward_model": first["stages"]["normalize"]["uri"]}}
    child = [f"--set={each}" for each in (f"model={champion}", f"reward={reward}", "promote=null", "policy.steps=1")]
    project("run", *child).refused("start: champion")
    assert project.run(*child, f"--set=name={project.config['name']}-child")["status"] == "FINISHED"

    third = project.run("--set", "policy.steps=30")
    verdict = third["stages"]["promote"]["metrics"]
    assert (verdict["promoted"], verdict["version"], verdict["champion_version"]) == (True, 3, 2)
    assert_keeps_keys(third | {"stages": {}}, first | {"stages": {}})
    assert_keeps_keys(verdict, second["stages"]["promote"]["metrics"])
    assert project("rollback", "--json").json.items() >= {"champion": 2, "rolled_back": 3}.items()
    assert trimtab("generate", champion, prompts, *GREEDY).lines == champions_lines
    assert project("rollback", "--json").json.items() >= {"champion": 1, "rolled_back": 2}.items()

    compared = trimtab("compare", first["run_id"], third["run_id"], "--json").json
    assert compared["config"]["policy.steps"] == ["3", "30"]
