"""DPG through the pipeline, and the Python API."""

import pytest

import trimtab as api
from tests.project import VOWELS, trimtab
from tests.tiny import share_of_vowels

GOOD = {"contains": ["good"]}


def dpg(project, *constraints, **policy):
    policy = {"method": "dpg", "steps": 30, "learning_rate": 0.01, "constraints": list(constraints), **policy}
    return project.set(data={}, reward={}, policy=policy, evaluate__samples=256)


def test_constraints_alone_need_no_reward_stage(project):
    dpg(project, {"name": "good", "scorer": GOOD}, offline=True, features={"vowels": {"scorer": VOWELS}})
    result = project.set(promote={}).run()
    stages, metrics = result["stages"], result["stages"]["evaluate"]["metrics"]
    assert list(stages) == ["tokenize", "tune-policy", "evaluate", "promote"]
    assert metrics["good_target"] == 1 and metrics["good_low"] > metrics["good_base_high"]
    assert stages["promote"]["metrics"]["promoted"] and "closeness" in result["reasons"][0]
    logged = project.mlflow.get_run(result["run_id"]).data.metrics
    for name in ("z", "target_kl", "target_js", "proposal/target_tv", "vowels", "proposal/vowels", "effective_samples"):
        assert f"policy/{name}" in logged
    assert logged["policy/proposal_updates"] > 0


def test_quasi_rejection_reaches_the_moment_that_short_tuning_does_not(project):
    stages = dpg(project, {"scorer": {"contains": ["e"]}, "moment": 0.8}, steps=1, learning_rate=1e-4).stages()
    assert stages["evaluate"]["metrics"]["constraint_1"] < 0.65
    file = project.folder / project.write("ask.jsonl", [{"prompt": ""}])
    rows = trimtab("generate", stages["tune-policy"]["uri"], file, "--samples", 500, "--qrs").lines
    assert sum("e" in row["response"].lower() for row in rows) / 500 == pytest.approx(0.8, abs=0.07)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"scorer": {"contains": "zzzzzz"}}, "meets constraint_1"),
        ({"scorer": VOWELS, "moment": 2}, "cannot be reached"),
    ],
)
def test_an_impossible_target_stops_the_run(project, constraint, message):
    dpg(project, constraint)("run").refused(message)


def test_the_python_api_tunes_reports_and_saves_without_a_store(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    events, settings = [], {"method": "rloo", "steps": 12, "learning_rate": 0.01, "generation": {"max_new_tokens": 6}}
    tuned = api.tune(models(), ["the", "we"], reward=share_of_vowels, subscribers=[events.append], **settings)
    assert not list(tmp_path.iterdir())
    assert [event.step for event in events if isinstance(event, api.StepDone)] == list(range(1, 13))
    assert {type(event) for event in events} == {api.StepDone, api.Metrics, api.FreshSamples}
    before, after = (model.generate("we", samples=64, max_new_tokens=6) for model in (api.load(models()), tuned))
    assert sum(share_of_vowels([], after)) > 1.5 * sum(share_of_vowels([], before))
    tuned.save("mine")
    assert api.load("mine").generate("we", samples=64) == after


def test_the_python_api_takes_constraints_and_explains_mistakes(models):
    events, settings = [], {"steps": 8, "learning_rate": 0.003, "offline": True, "generation": {"max_new_tokens": 6}}
    api.tune(models(), method="dpg", constraints=[{"scorer": GOOD}], subscribers=[events.append], **settings)
    assert any(isinstance(event, api.ProposalUpdated) for event in events)
    with pytest.raises(api.InputError, match="Did you mean steps"):
        api.tune(models(), reward=GOOD, step=3)
