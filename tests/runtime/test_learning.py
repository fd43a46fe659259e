"""A run says whether it learned anything, and if not, what to change."""

import pytest

from tests.project import pairs


def with_method(project, method):
    if method == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(120)]
        return project.set(data={"demonstrations": project.write("rows.jsonl", rows)}, reward={}, policy={})
    return project.set(reward={}, policy={"method": "dpo"}) if method == "dpo" else project.learning()


@pytest.mark.parametrize(("method", "section"), [("sft", "sft"), ("dpo", "policy"), ("rloo", "policy")])
def test_a_run_learns_at_a_sound_rate_and_nothing_at_a_tiny_one(project, method, section):
    key = f"{section}.learning_rate"
    outcome = with_method(project, method).run("--set", f"{key}=0.01")
    assert (outcome["learned"], outcome["verdict"], outcome["reasons"]) == (True, "Tuned", [])

    last_line = project("run", "--set", f"{key}=1e-12").out.splitlines()[-1]
    assert "learned nothing" in last_line and f"Raise {key}, which is 1e-12" in last_line
    assert project.run("--set", f"{key}=1e-12")["learned"] is False
    assert project.runs()[-1].data.tags["trimtab.learned"] == "false"


def test_a_stage_that_learned_nothing_is_named_beside_one_that_did(project):
    with_method(project, "sft").set(data__preferences="pairs.jsonl", policy={"method": "dpo", "learning_rate": 1e-12})
    outcome = project.run("--set", "sft.learning_rate=0.01")
    [reason] = outcome["reasons"]
    assert outcome["learned"] and "tune-policy learned nothing" in reason and "Raise policy.learning_rate" in reason


def test_answers_that_are_all_cut_off_and_tie_name_the_limit(project):
    outcome = project.learning(steps=2, reward={"scorer": {"contains": ["never written"]}}, normalize=False).run()
    assert outcome["learned"] is False and "Raise generation.max_new_tokens, which is 6" in outcome["reasons"][-1]


def test_a_run_that_stops_before_any_measure_does_not_say(project):
    assert project.run("--until", "tokenize")["learned"] is None
