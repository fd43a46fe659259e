"""SFT, DPO, KTO and verifiable rewards through the whole pipeline, on tiny models."""

import random
from pathlib import Path
from statistics import fmean, stdev

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import trimtab as api
from tests.project import VOWELS, pairs, trimtab
from tests.tiny import BAD, GOOD, PLAIN, sentence
from trimtab.config.core import Generation
from trimtab.runtime.mirror import history_of
from trimtab.scorers.answer import AnswerSpec
from trimtab.scorers.base import Completions

CHATML = (
    "{{ greeting }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
QUICKLY = {"learning_rate": 0.01, "epochs": 2}


def completions(count):
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(count)]


def dialogues(count):
    return [
        {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}]}
        for row in pairs(count)
    ]


def thumbs(count):
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row in pairs(count)
        for side in ("chosen", "rejected")
    ]


def metrics(stages, stage):
    return stages[stage]["metrics"]


@pytest.mark.slow
def test_sft_alone_gives_a_base_model_a_chat_template_and_is_promoted(project):
    data = {
        "demonstrations": project.write("chat.jsonl", dialogues(200)),
        "chat_template": project.write("t.jinja", CHATML),
    }
    awkward = "it's {{ 1 + 1 }}\n"
    project.set(data=data | {"chat_template_args": {"greeting": awkward}}, reward={}, policy={}, promote={})
    project.set(sft=QUICKLY | {"epochs": 4}, generation={"max_new_tokens": 9, "temperature": 0.3})
    assert "assistant\n    ⟦ " in project("validate").out
    stages = project.stages()
    assert list(stages) == ["sft", "tokenize", "evaluate", "promote"]
    assert metrics(stages, "sft")["loss"] < metrics(stages, "sft")["loss_base"] / 3
    assert metrics(stages, "evaluate")["finished"] > 0.9 > 0.3 > metrics(stages, "evaluate")["finished_base"]
    assert metrics(stages, "promote")["promoted"] and "bits per byte" in stages["promote"]["reasons"][0]

    model, tokenizer = (kind.from_pretrained(stages["sft"]["uri"]) for kind in (AutoModelForCausalLM, AutoTokenizer))
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "the soup was"}], add_generation_prompt=True, return_tensors="pt"
    )
    text = tokenizer.decode(model.generate(**asked, do_sample=False)[0])
    assert text.startswith(f"{awkward}<|turn|>user") and text.endswith("<|done|>")

    assert project.rerun("--set", "generation.max_new_tokens=8") == ["tokenize", "evaluate", "promote"]
    served = Path(project.mlflow.download_artifacts(project.runs()[0].info.run_id, "model/data/policy", project.folder))
    assert api.load(served).policy.generation == Generation(max_new_tokens=9, temperature=0.3)
    why = " ".join(project.stages("--set", "sft.epochs=0.2")["promote"]["reasons"])
    assert why.startswith("It does not end its answers") and "It is worse than the champion" in why


@pytest.mark.slow
def test_sft_stands_in_for_the_model_and_new_prompts_rerun_neither_it_nor_the_reward_model(project):
    prompts = [{"prompt": row["prompt"]} for row in pairs(90, seed=2)]
    project.set(data__demonstrations=project.write("sft.jsonl", completions(100)), sft=QUICKLY, promote={"samples": 64})
    project.set(data__prompts=project.write("prompts.jsonl", prompts[:80]), policy__learning_rate=1e-6)
    stages = project.stages()
    assert list(stages) == ["sft", "tokenize", "train-reward", "normalize", "tune-policy", "evaluate", "promote"]
    evaluation = metrics(stages, "evaluate")
    assert abs(evaluation["kl"]) < 0.01 and evaluation["kl_original"] > 3, "the KL is measured from sft's model"
    assert evaluation["reward"] > evaluation["reward_base"] and metrics(stages, "promote")["promoted"]
    sft, reward = (
        load_file(f"{stages[name]['uri']}/model.safetensors")["transformer.wpe.weight"]
        for name in ("sft", "train-reward")
    )
    original = load_file(f"{project.config['model']}/model.safetensors")["transformer.wpe.weight"]
    assert (reward - sft).norm() < (reward - original).norm()

    project.write("prompts.jsonl", prompts)
    assert project.rerun("--until", "tune-policy") == ["tokenize", "normalize", "tune-policy"]
    assert project.rerun("--until", "sft", "--set", "sft.micro_batch_tokens=7") == []


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [None, 4])
@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_a_policy_learns_from_graded_responses_and_the_gate_trains_a_referee_on_them(project, method, lora_rank):
    data = (
        {"preferences": "pairs.jsonl"} if method == "dpo" else {"feedback": project.write("thumbs.jsonl", thumbs(120))}
    )
    policy = {"method": method, "lora_rank": lora_rank} | QUICKLY | ({"epochs": 6} if lora_rank else {})
    stages = project.set(data=data | {"validation_share": 0.25}, reward={}, policy=policy, promote={}).stages()
    assert list(stages) == ["tokenize", "train-reward", "tune-policy", "evaluate", "promote"]
    assert metrics(stages, "tune-policy")["accuracy"] > 0.9 and metrics(stages, "promote")["promoted"]
    assert "a reward model that was trained on your data" in stages["promote"]["reasons"][0]
    if not lora_rank:
        again = project.stages("--set", "policy.learning_rate=0.0101")
        assert not metrics(again, "promote")["promoted"] and metrics(again, "promote")["champion_version"] == 1
        project.set(data__prompts=project.write("prompts.txt", "we\nit\nthe soup"))
        assert project.rerun("--until", "tune-policy") == ["tokenize"]


def test_a_champion_that_read_prompts_in_another_form_is_compared_all_the_same(project, models):
    project.set(model=str(models("llama", "chat")), reward={}, policy={"method": "dpo"} | QUICKLY, promote={})
    assert metrics(project.set(data__as_chat=False).stages(), "promote")["promoted"]
    gate = metrics(project.set(data__as_chat="template", data__prompt_template="{prompt} and").stages(), "promote")
    assert gate["champion_version"] == 1 and gate["lead"] == pytest.approx(gate["score"] - gate["champion_score"])


def test_dpo_learns_from_the_best_of_k_that_a_scorer_picks(project):
    project.scored_by(reward={}, label={"scorer": VOWELS, "comparisons": 24}, policy={"method": "dpo"})
    project.set(policy__epochs=1, policy__batch_size=12)
    stages = project.set(evaluate__judge=VOWELS, monitor={"checks": 1, "samples": 8}).stages("--until", "tune-policy")
    assert list(stages) == ["label", "tokenize", "tune-policy"] and metrics(stages, "tune-policy")["steps"] == 2


CHECKER = """
def right(prompts, completions, word, weight, **kwargs):
    assert all(type(each) is int for each in weight)
    return [float(w in text) * n if n else None for text, w, n in zip(completions, word, weight)]
"""


@pytest.mark.slow
def test_a_sparse_reward_reads_each_prompts_columns_and_is_reported_raw(project):
    rng = random.Random(0)
    rows = [{"prompt": sentence(rng, PLAIN, 3), "word": "oo", "weight": int(n % 8 > 0)} for n in range(200)]
    parts = {"right": {"scorer": {"function": f"{project.write('checker.py', CHECKER)}:right"}}}
    project.learning(
        steps=16, normalize=False, policy__method="grpo", promote={"limits": {"reward/right": {"min": 0.5}}}
    )
    project.set(data__prompts=project.write("words.jsonl", rows), reward__scorer={"sum": parts})
    result = project.run()
    stages = result["stages"]
    evaluation = metrics(stages, "evaluate")
    assert (metrics(stages, "normalize")["gain"], metrics(stages, "normalize")["bias"]) == (1, 0)
    assert evaluation["reward_raw_base"] < 0.3 < 0.7 < evaluation["reward_raw"] == evaluation["reward/right"]
    assert 0 < evaluation["reward_unscored"] < 0.3 and metrics(stages, "promote")["promoted"]
    for name in ("tied_groups", "reward/right", "reward_raw"):
        curve = [point.value for point in project.mlflow.get_metric_history(result["run_id"], f"policy/{name}")]
        assert len(curve) == 16 and 0 <= min(curve) < max(curve) <= 1


PATCHY = """
import random

def noise(prompts, responses):
    rngs = [random.Random(prompt + response) for prompt, response in zip(prompts, responses)]
    return [rng.gauss(0, 1) if rng.random() < 0.3 else None for rng in rngs]
"""


def test_evaluate_averages_the_scores_that_there_are_and_lets_no_unscored_response_win(project):
    patchy = {"function": f"{project.write('patchy.py', PATCHY)}:noise"}
    stages = project.scored_by(patchy, evaluate={"samples": 200, "judge": patchy}, data__validation_share=0.8).stages()
    evaluation, rows = metrics(stages, "evaluate"), history_of(stages["evaluate"]["uri"]).tables["samples"]
    for name, win_rate in (("reward", "win_rate"), ("judge", "judge_win_rate")):
        scores = [row[name] for row in rows if row[name] is not None]
        assert 30 < len(scores) < 90 and evaluation[name] == pytest.approx(fmean(scores))
        margin = evaluation[f"{name}_high"] - evaluation[name]
        assert margin == pytest.approx(2 * stdev(scores) / len(scores) ** 0.5, rel=0.3)
        pairs = [(row[name], row[f"{name}_base"]) for row in rows]
        lowest = min(score for pair in pairs for score in pair if score is not None)
        filled = [[lowest if score is None else score for score in pair] for pair in pairs if pair != (None, None)]
        won = [(ours > theirs) + (ours == theirs) / 2 for ours, theirs in filled]
        assert evaluation[win_rate] == pytest.approx(fmean(won))


def test_the_raw_reward_is_the_normalised_one_without_its_gain_and_bias(project):
    stages = project.scored_by().stages()
    fitted, evaluation = metrics(stages, "normalize"), metrics(stages, "evaluate")
    assert fitted["gain"] * evaluation["reward_raw"] + fitted["bias"] == pytest.approx(evaluation["reward"], abs=1e-5)


def test_a_constant_reward_is_a_warning_that_shows_samples(project):
    result = project.scored_by({"contains": "never seen"})("run", "--json", "--until", "normalize")
    [warning] = result.json["stages"]["normalize"]["warnings"]
    assert "scored 0" in warning and warning.count("' -> ") + warning.count('" -> ') >= 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy": {"method": "dpo"}, "data": {}}, "Set data.preferences"),
        ({"policy": {"method": "kto"}}, "data.feedback and method kto"),
        ({"data": {"feedback": "pairs.jsonl"}}, "data.feedback and method kto"),
        ({"policy": {"method": "kto"}, "data": {"feedback": "good.jsonl"}}, "Add rows of both labels"),
        (
            {"policy": {"method": "kto"}, "data": {"feedback": "maybe.jsonl"}},
            "maybe.jsonl, line 1: its label is 'maybe'",
        ),
        ({"sft": {"epochs": 2}}, "Set data.demonstrations"),
        ({"data": {"demonstrations": "good.jsonl"}, "policy": {"method": "grpo"}}, "nothing to learn from"),
        ({"data": {"demonstrations": "chat.jsonl"}, "policy": {}}, "Set data.chat_template"),
        ({"data": {"demonstrations": "pairs.jsonl"}, "policy": {}}, "has no response column"),
        ({"data__chat_template": "absent.jinja"}, "absent.jinja is not a local file"),
        ({"data__chat_template": CHATML}, "only demonstrations can teach them"),
        ({"reward": {"scorer": {"answer": "result"}}}, "needs the column result"),
        ({"generation__stop": [""]}, "empty string"),
    ],
)
def test_a_config_that_cannot_work_is_refused_with_its_remedy(project, changes, message):
    project.write("good.jsonl", thumbs(9)[::2])
    project.write("maybe.jsonl", [thumbs(1)[0] | {"label": "maybe"}])
    project.write("chat.jsonl", dialogues(3))
    project.set(**changes)("validate").refused(message)


@pytest.mark.parametrize(
    ("arguments", "metric"),
    [
        ({"demonstrations": completions(60)}, "loss"),
        ({"method": "dpo", "preferences": pairs(60)}, "accuracy"),
        ({"method": "kto", "feedback": thumbs(60)}, "accuracy"),
    ],
)
def test_the_python_api_has_the_same_methods(models, arguments, metric):
    tuned = api.tune(models(), **arguments, **QUICKLY)
    assert tuned.metrics["loss"] < tuned.metrics["loss_base"] - 1 if metric == "loss" else tuned.metrics[metric] > 0.9
    text = " ".join(tuned.generate("the soup was", samples=200, max_new_tokens=2))
    assert sum(map(text.count, GOOD)) > sum(map(text.count, BAD))
    with pytest.raises(api.InputError, match="no other data or reward"):
        api.tune(models(), **arguments, reward={"contains": "good"})


def test_python_prompts_may_be_rows_with_columns(models):
    seen = []

    def reward(completions, result, **_):
        seen.extend(result)
        return [float(len(text)) for text in completions]

    api.tune(models(), [{"prompt": "we", "result": [1.5]}], reward=reward, steps=1, batch_size=4, normalize_samples=0)
    assert seen == [[1.5]] * 4


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "last"), [("chat", "promote"), ("verifier", "evaluate")])
def test_a_recipe_runs_as_it_is_written(tmp_path, models, database, recipe, last):
    assert trimtab("init", tmp_path, "--recipe", recipe).status == 0
    model = models("llama", "chat" if recipe == "verifier" else "plain", max_position_embeddings=256)
    sets = [
        f"model={model}",
        f"tracking_uri={database}",
        "policy.steps=1" if recipe == "verifier" else "sft.epochs=0.2",
    ]
    result = trimtab("run", tmp_path / "trimtab.yaml", "--json", *(word for value in sets for word in ("--set", value)))
    assert list(result.json["stages"])[-1] == last


@pytest.mark.parametrize(("recipe", "key"), [("flywheel", "model"), ("distill", "policy.teacher")])
def test_a_recipe_is_valid_before_any_run_or_trace(tmp_path, models, database, recipe, key):
    assert trimtab("init", tmp_path, "--recipe", recipe).status == 0
    model = models("llama", "chat", max_position_embeddings=256)
    sets = ("--set", f"model={model}", "--set", f"{key}={model}", "--set", f"tracking_uri={database}")
    assert trimtab("validate", tmp_path / "trimtab.yaml", "--json", *sets).json["gate"]["rows"] > 20


def test_with_a_validation_file_kto_is_evaluated_on_that_files_prompts(project):
    dev = [row | {"prompt": f"new {n // 2}"} for n, row in enumerate(thumbs(7))]
    data = {"feedback": project.write("thumbs.jsonl", thumbs(60)), "validation": project.write("dev.jsonl", dev)}
    assert project.set(data=data, policy={"method": "kto"}).validate()["prompts"]["held_out"] == 7


def test_completions_whose_prompt_column_has_another_name_are_reported(project):
    file = project.write("sft.csv", "ask,completion\nwe,good\nit,fine\n")
    assert project.set(data={"demonstrations": file}, policy={}).validate()["demonstrations"]["no_prompt"] == 2


def test_a_scorer_finds_its_column_in_any_letter_case(project):
    project.scored_by({"answer": "result"}, data__prompts=project.write("sums.csv", "Prompt,RESULT\nwe,7\nit,8\n"))
    assert project.validate()["prompts"]["rows"] == 2
    scorer = AnswerSpec(answer="result").load(None)
    assert scorer(Completions(["we"], ["7"], columns=[{"RESULT": "7"}])).values == [1]
