"""The gate through the whole pipeline, with tiny models that are really tuned."""

import gc
import json
import weakref
from pathlib import Path

import pytest
from transformers import PreTrainedModel

from tests.project import SCORERS, VOWELS, pairs, texts
from trimtab.data.split import prompt_id
from trimtab.evaluation.scores import read_scores

MORE_SCORERS = """
import json

def characters(prompts, responses):
    return [len(text) for text in responses]

def no_vowels(prompts, responses):
    return [float(sum(letter in "aeiou" for letter in text) < 3) for text in responses]

def spy(prompts, responses):
    with open(__file__ + ".calls", "a") as calls:
        print(json.dumps([prompts, responses]), file=calls)
    return vowels(prompts, responses)
"""
CHARACTERS, NO_VOWELS, SPY = ({"function": f"scorers.py:{name}"} for name in ("characters", "no_vowels", "spy"))


@pytest.fixture
def gated(project):
    project.write("scorers.py", SCORERS + MORE_SCORERS)
    return project.learning(steps=8, evaluate__samples=32, monitor__checks=0, promote={"samples": 64})


def verdict(project, *changes):
    result = project.run(*(f"--set={change}" for change in changes))
    return result["stages"]["promote"]["metrics"], result["stages"]["promote"]["reasons"], result


def prompts_scored(project):
    """Return the prompts that the spy has seen since this was last called."""
    calls = project.folder / "scorers.py.calls"
    prompts = {prompt for line in calls.read_text().splitlines() for prompt in json.loads(line)[0]}
    calls.unlink()
    return prompts


def test_longer_responses_do_not_win_the_alias_for_an_untuned_model(gated):
    words = {"contains": ["the", "food", "was"]}
    gated.set(reward={"scorer": words}, generation__max_new_tokens=3, policy__steps=24, normalize__samples=256)
    figures, reasons, _ = verdict(gated)
    assert figures["promoted"] and reasons[0].startswith("The referee is the reward that it was tuned to"), reasons
    assert "Its raw reward is" in reasons[1] and 0 < figures["lead_raw"] <= 1 < figures["lead"]

    untuned = ("policy.steps=1", "policy.learning_rate=1e-12", "generation.max_new_tokens=24")
    figures, reasons, _ = verdict(gated, *untuned)
    assert not figures["promoted"] and figures["lead_high"] < 0 and figures["base/lead"] == 0
    assert "Changed since the champion was made: the generation settings, the tuning settings." in reasons

    # Under another reward the champion is worse than no tuning at all, which does not make no tuning an improvement.
    opposite = {"sum": {"words": {"scorer": words, "weight": -1}}}
    figures, reasons, _ = verdict(gated.set(reward={"scorer": opposite}), *untuned[:2])
    assert figures["lead_low"] > 0 and not figures["promoted"] and "better than the base model" in reasons[1]
    assert "Changed since the champion was made: the reward, the tuning settings." in reasons


def test_a_policy_does_not_beat_itself_under_other_generation_settings(gated):
    first = gated.run()["stages"]
    assert first["promote"]["metrics"]["promoted"]
    copy = (f"model={first['tune-policy']['uri']}", "policy.steps=1", "policy.learning_rate=1e-12")
    figures, _, _ = verdict(gated, *copy, "generation={max_new_tokens: 12, temperature: 0.5, stop: [d]}")
    assert not figures["promoted"] and (figures["champion_version"], figures["lead"]) == (1, 0)


def test_a_policy_that_only_grew_longer_is_refused_unless_that_is_allowed(gated):
    gated.set(reward={"scorer": CHARACTERS}, evaluate__judge=CHARACTERS)
    figures, reasons, _ = verdict(gated)
    assert not figures["promoted"] and figures["lead_low"] > 0 and figures["lead_at_equal_length"] == 0
    assert "referee is the reward" in reasons[0] and reasons[1].startswith("Length alone explains its lead")
    assert verdict(gated, "promote.allow_length_lead=true")[0]["promoted"]


def test_longer_responses_are_no_fault_if_a_checker_of_answers_prefers_them(gated, monkeypatch):
    """Here an answer is right only after enough working, so length explains the whole lead."""
    monkeypatch.setattr("trimtab.scorers.answer.is_same_text", lambda response, right: len(response) >= int(right))
    rows = [{"prompt": row["prompt"], "working": 9} for row in pairs(200)]
    gated.set(data__prompts=gated.write("rows.jsonl", rows), reward={"scorer": {"answer": "working"}})
    figures, _, _ = verdict(gated, "evaluate.judge=null")
    assert figures["promoted"] and figures["lead_at_equal_length_low"] < 0.1 * figures["lead"]


def test_a_policy_that_gained_reward_and_broke_a_suite_is_refused(gated):
    prompts = gated.write("suite.jsonl", [{"prompt": f"<b>{row['prompt']}"} for row in pairs(10, seed=5)])
    suites = {"terse": {"scorer": NO_VOWELS, "max_drop": 0.05}, "open": {"scorer": VOWELS}}
    gated.set(evaluate__suites={name: suite | {"prompts": prompts} for name, suite in suites.items()})
    figures, reasons, result = verdict(gated)
    assert not figures["promoted"] and figures["lead_low"] > 0
    assert reasons[1].startswith("The suite terse dropped against the base model") and "open" not in " ".join(reasons)
    evaluation = result["stages"]["evaluate"]["metrics"]
    assert evaluation["suite/terse_high"] < evaluation["suite/terse_base_low"]
    page = Path(result["report"]).read_text()
    assert "In the suite terse, against the base model" in page and "&lt;b&gt;" in page

    # It may also not lose what the champion has gained.
    gated.set(evaluate__suites__terse__max_drop=1)
    assert verdict(gated)[0]["promoted"]
    _, reasons, result = verdict(gated, "policy.steps=2")
    assert any(reason.startswith("The suite open dropped against the champion, version 1") for reason in reasons)
    assert "In the suite open, against the champion, version 1" in Path(result["report"]).read_text()


def test_prompts_that_the_judge_does_not_score_are_no_evidence(gated):
    gated.write("some.py", "def score(ps, rs): return [len(r) if len(p) % 2 else None for p, r in zip(ps, rs)]")
    one_look = "promote.max_samples=64"
    every, some = (
        verdict(gated.set(evaluate__judge=judge), one_look)[0] for judge in (NO_VOWELS, {"function": "some.py:score"})
    )
    assert every["base/samples"] == 64 > some["base/samples"] > 0

    gated.mlflow.set_registered_model_alias(gated.config["name"], "champion", "1")
    gated.write("some.py", "def score(ps, rs): return [None] * len(rs)")
    assert "Too few responses got a score" in verdict(gated, one_look, "policy.steps=1")[1][0]


def test_a_champion_that_cannot_read_chat_gives_a_verdict_and_no_error(gated, models):
    assert verdict(gated)[0]["promoted"]
    gated.write("prompts.jsonl", [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in pairs(200, 3)])
    figures, reasons, _ = verdict(gated.set(model=str(models("llama", "chat"))), "policy.steps=1")
    assert not figures["promoted"] and "The champion cannot answer this run's prompts" in reasons[0]


def test_tuning_evaluate_and_the_gate_each_have_their_own_prompts(gated):
    corpus = gated.write("texts.jsonl", texts(40))
    gated.set(data__texts=corpus, data__validation_share=0.4, reward={"scorer": SPY}, promote__max_samples=64)
    gated.set(policy={"method": "ilql", "steps": 1, "head_width": 4, "betas": [0, 1]})
    seen = []
    for stage in ("tune-policy", "evaluate", "promote"):
        result = gated.run("--until", stage)
        seen.append(prompts_scored(gated))
    assert min(map(len, seen)) > 16 and sum(map(len, seen)) == len(set().union(*seen))

    scores = read_scores(result["stages"]["evaluate"]["uri"])
    assert {row["prompt_id"] for row in scores} == set(map(prompt_id, seen[1]))
    assert {"reward", "reward_raw", "kl", "length"} < scores[0].keys()


def test_few_prompts_and_cut_responses_are_pointed_out(gated):
    gated.write("prompts.jsonl", [{"prompt": row["prompt"], "topic": "food"} for row in pairs(200)])
    figures, reasons, result = verdict(gated, "data.validation_share=0.02", "policy.steps=2")
    assert not figures["promoted"] and "too few prompts to tell" in reasons[1]
    assert any("cut off" in warning for warning in result["stages"]["evaluate"]["warnings"])
    page = Path(result["report"]).read_text()
    assert "come from few prompts" in page and "were cut off at 6 tokens" in page


def test_one_model_is_in_memory_at_a_time(gated, models, monkeypatch):
    assert verdict(gated)[0]["promoted"]
    judge = {"classifier": str(models("bert", labels="no+yes")), "label": "yes"}
    suite = {"prompts": "prompts.jsonl", "scorer": judge}
    gated.set(reward={"scorer": {"reward_model": str(models(labels="score"))}}, policy__steps=1)
    gated.set(evaluate__judge=judge, evaluate__suites={"all": suite}, promote={"samples": 8, "max_samples": 16})
    gated.run("--until", "tune-policy")
    alive, others, load = weakref.WeakSet(), [], PreTrainedModel.from_pretrained.__func__

    def from_pretrained(kind, *arguments, **options):
        gc.collect()
        others.append(len(alive))
        result = load(kind, *arguments, **options)
        alive.add(result[0] if isinstance(result, tuple) else result)
        return result

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(from_pretrained))
    assert gated.rerun() == ["evaluate", "promote"]
    assert len(others) >= 10 and max(others) == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("promote.limits={kl_base: {max: 1}}", "will not measure kl_base"),
        ("promote.limits={normalize/gain_low: {max: 1}}", "will not measure normalize/gain_low"),
        ("promote.limits={judge_positive: {min: 1}}", "will not measure judge_positive"),
        ("promote.limits={kl_original: {max: 1}}", "will not measure kl_original"),
        ("promote.max_samples=8", "max_samples is below samples"),
        ("evaluate.suites={a_base: {prompts: prompts.jsonl, scorer: {contains: a}}}", "cannot end in _base"),
        ("evaluate.suites={sums: {prompts: prompts.jsonl, scorer: {answer: result}}}", "needs the column result"),
        ("evaluate.suites={sums: {prompts: gone.jsonl, scorer: {contains: a}}}", "gone.jsonl"),
    ],
)
def test_what_the_gate_could_not_measure_is_refused_before_any_work(gated, change, words):
    gated.set(evaluate__judge=VOWELS)("validate", "--set", change).refused(words)
