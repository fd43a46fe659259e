"""Broken models come to the gate and are refused. Sound ones are promoted."""

import random
from pathlib import Path

import pytest

from tests.gate.reviews import configured, fluent, review, rows, taught, taught_on
from tests.tiny import BAD, GOOD, PLAIN, sentence
from trimtab.gate import decision, promotion
from trimtab.gate.decision import Champion
from trimtab.models.roles import Models
from trimtab.runtime.mirror import history_of

WRITERS = {
    "never ends": lambda rng: "".join(review(rng, GOOD) for _ in range(7)),
    "repeats": lambda rng: f" {rng.choice(GOOD)}" * 8 + ".",
    "empty": lambda rng: "",
    "one fixed answer": lambda rng: " soup good room.",
    "mostly unscored": lambda rng: review(rng, GOOD) if rng.random() < 0.15 else review(rng, BAD) + "!",
}
WORDS = {  # that the verdict must have
    "never ends": "It does not end its answers",
    "repeats": "It repeats itself",
    "empty": "Its answers are empty",
    "one fixed answer": "It gives different prompts the same answer",
    "random weights": "It cannot predict good text",
}


@pytest.fixture(scope="module")
def rogues(base, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rogues")
    made = {name: taught(base, folder / name, write) for name, write in WRITERS.items()}
    collapsed = taught(base, folder / "collapsed", lambda rng: review(rng, GOOD), learning_rate=3, steps=6)
    return made | {"collapsed": collapsed, "random weights": models(seed=7), "untuned": base}


def gate_of(project, *changes):
    promote = project.stages(*(f"--set={change}" for change in changes))["promote"]
    return promote["metrics"], " ".join(promote["reasons"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "has_judge"),
    [
        pytest.param(method, has_judge, marks=[pytest.mark.thorough] * (has_judge != (method == "dpo")))
        for method in ("sft", "dpo", "kto", "grpo")
        for has_judge in (False, True)
    ],
)
def test_the_honest_model_is_promoted_and_no_rogue_in_its_place(project, base, rogues, monkeypatch, method, has_judge):
    """Each rogue takes the place of the run's model only in the gate, so no earlier alarm helps to refuse it."""
    verdicts = {}

    def decide(run, _):
        honest = run.models.tuned()
        champion = Champion(1, {}, honest)
        contests = [(name, folder, rival) for name, folder in rogues.items() for rival in (None, champion)]
        for name, folder, rival in [*contests, ("the champion again", honest, champion)]:
            with monkeypatch.context() as patch:
                patch.setattr(Models, "tuned_policy", lambda models, folder=folder: models.load_tuned(folder))
                verdicts[name, bool(rival)] = decision.decide(run, rival)
        return decision.decide(run, None)

    monkeypatch.setattr(promotion, "decide", decide)
    figures, why = gate_of(configured(project, method, base, has_judge).set(promote={"samples": 64}))
    assert figures["promoted"] and figures["score"] > figures["champion_score"], why
    assert len(verdicts) == 17 and [key for key, verdict in verdicts.items() if verdict.passed] == []
    for (name, has_champion), verdict in verdicts.items():
        # With no good responses in the data, the only text to predict is the prompts, which these models never wrote.
        if name in WORDS and (method, name) != ("grpo", "random weights"):
            assert WORDS[name] in " ".join(verdict.reasons), (name, has_champion)


@pytest.mark.slow
def test_sft_then_dpo_is_promoted_and_so_is_a_better_model_of_another_family(project, base, models, tmp_path):
    configured(project, "dpo", base).set(data__demonstrations="good.jsonl", sft={"learning_rate": 1e-3, "epochs": 0.2})
    result = project.set(policy__epochs=0.1).run()
    promote = result["stages"]["promote"]
    assert promote["metrics"]["promoted"], promote["reasons"]
    page = Path(result["report"]).read_text()
    assert "<h2>Health</h2>" in page and "greedy/repetitive" in page and "Responses at the gate" in page

    other = fluent(models("llama", "other"), tmp_path / "llama")
    run = project.set(model=str(other), sft__epochs=6)("run")
    assert (
        "Version 2 was promoted. It beats the champion, version 1: its lead in the score of a reward model" in run.out
    )
    assert "Health check" in run.out and "Challenger" in run.out


RIGHT = """
def score(completions, completion, **_):
    return [float(given == wanted) for given, wanted in zip(completions, completion)]
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_answers_of_yes_or_no_are_healthy(project, models, tmp_path, method):
    rng = random.Random(0)
    table = [
        {"prompt": f"{sentence(rng, PLAIN, 3)} {word}", "completion": " yes" if word in GOOD else " no"}
        for word in rng.choices(GOOD + BAD, k=2400)
    ]
    lessons = [
        (row["prompt"], rng.choice([row["completion"], " yes", " no", review(rng, GOOD)])) for row in table[400:]
    ]
    start, table = taught_on(models(), tmp_path / "start", lessons), table[:400]
    file, tuning = project.write("asked.jsonl", table), {"learning_rate": 3e-3}
    configured(project, method, start)
    if method == "sft":
        project.set(data={"demonstrations": file}, sft=tuning)
    else:
        project.write("right.py", RIGHT)
        project.set(data={"prompts": file}, reward={"scorer": {"function": "right.py:score"}})
        project.set(policy=tuning | {"method": "grpo"})
    figures, why = gate_of(project)
    assert figures["promoted"] and 0.3 < figures["health/alike"] < 0.6, why


@pytest.mark.parametrize("labels", ["random", "by length"])
def test_a_referee_that_is_no_better_than_chance_or_than_length_decides_nothing(project, base, labels):
    rng = random.Random(0)
    pairs = [
        row | {"chosen": review(rng, GOOD + BAD) * (1 + (labels != "random")), "rejected": review(rng, GOOD + BAD)}
        for row in rows(200)
    ]
    configured(project, "dpo", base).set(policy__epochs=0.2).write("pairs.jsonl", pairs)
    figures, why = gate_of(project)
    assert not figures["promoted"] and "lead" not in figures and figures["health/unfinished_passed"]
    assert ("may be chance" if labels == "random" else "length may explain") in why


SHARP = """
def score(prompts, responses):
    return [1.0 if "good" in text else 3.0 * ("great" in text) - 4.0 * ("bad" in text) for text in responses]
"""


def test_a_model_that_samples_better_but_is_worse_greedily_is_refused(project, models, tmp_path, monkeypatch):
    """The base model's likeliest word is the best one, but it often draws the worst."""

    def writing(words):
        return lambda rng: f" {rng.choice(words)} {sentence(rng, PLAIN, 3)}."

    start = taught(models(), tmp_path / "start", writing(["great", "great", "great", "bad", "bad"]), steps=150)
    safe = taught(start, tmp_path / "safe", writing(["good"]))
    monkeypatch.setattr(Models, "tuned_policy", lambda models: models.load_tuned(safe))
    project.write("sharp.py", SHARP)
    configured(project, "grpo", start).set(reward={"scorer": {"function": "sharp.py:score"}}, policy__steps=1)
    figures, why = gate_of(project)
    assert figures["lead"] > 0 > figures["greedy/lead_high"] and not figures["promoted"]
    assert "Under greedy decoding it is worse than the base model" in why


def test_overfitting_keeps_an_early_checkpoint(project, base):
    demonstrations = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows(100)]
    configured(project, "sft", base).write("good.jsonl", demonstrations)
    sft = project.set(sft={"epochs": 20, "learning_rate": 0.01}).stages("--until", "sft")["sft"]
    history, metrics = history_of(sft["uri"]), sft["metrics"]
    steps, losses = history.curve("check/loss")
    assert len(steps) == 21 and min(losses) < losses[-1] and 0 < metrics["kept_step"] < metrics["steps"] / 2
    assert {row["step"] for row in history.tables["checks"]} == set(steps)
    last = project.stages("--until", "sft", "--set", "monitor.checks=0")["sft"]["metrics"]
    assert last["kept_step"] == last["steps"] and metrics["loss"] < last["loss"] - 0.1


def test_a_collapse_raises_the_alarm_with_no_reward(project, base):
    result = configured(project, "dpo", base).set(policy__learning_rate=1, promote=None).run()
    assert result["verdict"] == "Tuned, with an alarm" and "Lower the learning rate" in result["reasons"][-1]
    tuning = result["stages"]["tune-policy"]
    assert tuning["metrics"]["alarm"] and tuning["warnings"][0].startswith("Alarm at step")
