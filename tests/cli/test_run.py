"""`trimtab run` from end to end, and what it leaves behind."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.project import VOWELS, Project, ended, pairs, spawn, trimtab
from trimtab.config.reading import read_config

ALL = ["tokenize", "train-reward", "normalize", "tune-policy", "evaluate"]
FOR_MODELS = ("torch", "transformers", "peft", "huggingface_hub", "datasets")
FOR_OTHER_COMMANDS = ("matplotlib", "kfp", "kubernetes", "boto3", "aiohttp")


def imported(result):
    """The modules that a process run with `-X importtime` imported."""
    return {line.rpartition("|")[2].strip() for line in result.err.splitlines()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, models, database):
    project = Project(tmp_path_factory.mktemp("run"), models(), database).set(evaluate__judge=VOWELS)
    return project, project.run()


def test_the_result_has_the_contracts_shape(finished):
    stages = finished[1]["stages"]
    assert list(stages) == ALL
    assert all(Path(s["uri"]).is_dir() and s["seconds"] > 0 and not s["cached"] for s in stages.values())
    reward, policy, evaluation = (stages[name]["metrics"] for name in ("train-reward", "tune-policy", "evaluate"))
    assert reward["accuracy"] == 1 and reward["train_seconds"] > 0 and reward["longer_wins_accuracy"] < 1
    assert (policy["steps"], policy["resumed_from"]) == (2, 0)
    for name in ("kl", "reward", "reward_base", "win_rate", "judge", "judge_base", "length", "finished", "distinct_2"):
        assert evaluation[f"{name}_low"] <= evaluation[name] <= evaluation[f"{name}_high"]


def test_mlflow_has_the_config_curves_tables_and_inputs(finished):
    project, result = finished
    run = project.mlflow.get_run(result["run_id"])
    assert run.info.status == "FINISHED" and run.info.end_time
    assert run.data.params["policy.steps"] == "2" and run.data.params["policy.kl_coef"] == "0.1"
    assert run.data.metrics["reward/accuracy"] == 1 and "system/cpu_utilization_percentage" in run.data.metrics
    assert [point.step for point in project.mlflow.get_metric_history(run.info.run_id, "policy/kl")] == [1, 2]
    assert run.data.tags["trimtab.uri.tune-policy"] == result["stages"]["tune-policy"]["uri"]
    assert [given.dataset.name for given in run.inputs.dataset_inputs] == ["preferences"]
    folder = Path(project.mlflow.download_artifacts(run.info.run_id, "", str(project.folder)))
    assert len(json.loads((folder / "evaluate/samples.json").read_text())["data"]) == 16
    assert "Tuned" in (folder / "report.html").read_text()


@pytest.mark.charts
def test_a_second_run_is_all_cached_without_torch_and_logs_the_same_results(finished):
    project, first = finished
    again = ended(spawn("run", project.file, "--json", python=["-X", "importtime"]))
    assert all(stage["cached"] for stage in again.json["stages"].values())
    assert "mlflow" in imported(again) and not imported(again) & {*FOR_MODELS, *FOR_OTHER_COMMANDS}
    charts = [re.findall(r"<img [^>]*>", Path(result["report"]).read_text()) for result in (first, again.json)]
    assert charts[0] and charts[0] == charts[1]
    old, new = (project.mlflow.get_run(result["run_id"]).data.metrics for result in (first, again.json))
    assert new == {name: value for name, value in old.items() if not name.startswith("system/")}


def test_status_imports_only_what_it_uses(finished):
    result = ended(spawn("status", finished[0].file, python=["-X", "importtime"]))
    assert result.status == 0 and "mlflow" in imported(result)
    assert not imported(result) & {*FOR_MODELS, *FOR_OTHER_COMMANDS}


def test_the_summary_says_where_everything_is(finished):
    project, result = finished
    summary = project("run").out
    assert result["stages"]["tune-policy"]["uri"] in summary and "mlflow ui --backend-store-uri" in summary
    assert "Before" in summary and "After" in summary and "Raw reward" in summary
    assert "Reward, raw" in Path(result["report"]).read_text()


def test_generate_refuses_more_responses_than_could_be_held():
    trimtab("generate", "model", "prompts.txt", "--samples", 10**5, "--best-of", 10**4).refused("Ask for fewer")


def test_validate_imports_only_what_it_uses_and_escapes_what_the_terminal_cannot_show(project):
    project.set(data__preferences=project.write("accents.jsonl", [row | {"prompt": "café"} for row in pairs(4)]))
    ascii_only = {"PYTHONIOENCODING": "ascii"}
    result = ended(spawn("validate", project.file, python=["-X", "importtime"], environment=ascii_only))
    assert result.status == 0 and r"caf\xe9" in result.out, result.err
    unused = {"mlflow", "datasets", *FOR_OTHER_COMMANDS} - {"boto3"}  # transformers imports that through accelerate
    assert "transformers" in imported(result) and not imported(result) & unused


def test_score_agrees_with_plain_transformers_and_applies_gain_and_bias(finished):
    project, result = finished
    reward, normalize = (result["stages"][name] for name in ("train-reward", "normalize"))
    file = project.folder / project.write("rows.jsonl", [{"prompt": "the soup", "response": " good", "id": "007"}])
    [raw], [scaled] = (trimtab("score", stage["uri"], file).lines for stage in (reward, normalize))
    model, tokenizer = (
        kind.from_pretrained(reward["uri"]) for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    plain = model(**tokenizer("the soup good", return_tensors="pt")).logits.item()
    assert raw == {"prompt": "the soup", "response": " good", "id": "007", "score": pytest.approx(plain, abs=1e-4)}
    assert scaled["score"] == pytest.approx(
        normalize["metrics"]["gain"] * plain + normalize["metrics"]["bias"], abs=1e-3
    )


def test_generate(finished):
    project, result = finished
    policy, reward = (result["stages"][name]["uri"] for name in ("tune-policy", "normalize"))
    file = project.folder / project.write("ask.txt", "the soup\nwe\n")
    rows = trimtab("generate", policy, file, "--samples", 20).lines
    assert [row["prompt"] for row in rows] == ["the soup"] * 20 + ["we"] * 20
    assert rows == trimtab("generate", policy, file, "--samples", 20).lines
    assert isinstance(AutoModelForCausalLM.from_pretrained(policy), torch.nn.Module)

    def mean_reward(rows):
        scored = trimtab("score", reward, project.folder / project.write("answers.jsonl", rows)).lines
        return sum(row["score"] for row in scored) / len(scored)

    assert (
        mean_reward(trimtab("generate", policy, file, "--samples", 20, "--best-of", 8).lines) > mean_reward(rows) + 0.5
    )
    trimtab("generate", reward, file).refused("tune-policy's URI")
    trimtab("generate", policy, file, "--beta", 1).refused("ILQL")


def test_a_change_reruns_only_what_depends_on_it(project):
    assert project.rerun("--until", "normalize") == ALL[:3]
    assert project.rerun() == ALL[3:]
    assert project.rerun("--set", "policy.kl_coef=0.2") == ALL[3:]
    assert project.rerun("--set", "normalize.std=2") == ALL[2:]
    assert project.rerun("--set", "evaluate.samples=8") == ALL[4:]
    (project.folder / "pairs.jsonl").rename(project.folder / "moved.jsonl")
    assert project.set(data__preferences="moved.jsonl").rerun() == []
    project.write("moved.jsonl", (project.folder / "moved.jsonl").read_text().replace("good", "gooe", 1))
    assert project.rerun() == ALL


def test_another_tokenizer_misses_the_cache(project, models):
    assert project.rerun("--until", "tokenize") == ["tokenize"]
    assert project.set(model=str(models(tokenizer="other"))).rerun("--until", "tokenize") == ["tokenize"]
    assert project.rerun("--until", "tokenize") == []


def test_the_reward_model_may_have_another_tokenizer(project, models):
    stages = project.set(reward__model=str(models("llama", "other"))).stages()
    samples = Path(stages["evaluate"]["uri"]) / "samples.jsonl"
    rows = trimtab("score", stages["normalize"]["uri"], samples).lines
    assert [row["score"] for row in rows] == pytest.approx([row["reward"] for row in rows], abs=1e-3)


@pytest.mark.parametrize("method", ["ppo", "rloo", "grpo"])
def test_each_online_method_raises_the_reward(project, method):
    metrics = project.learning(policy__method=method).stages()["evaluate"]["metrics"]
    assert metrics["reward_low"] > metrics["reward_base_high"] and metrics["kl"] > 0 and metrics["held_out"]


def test_labels_are_made_by_a_scorer_and_marked_so(project):
    stages = project.scored_by(reward={}, label={"scorer": VOWELS, "comparisons": 40}).stages()
    rows = [json.loads(line) for line in (Path(stages["label"]["uri"]) / "comparisons.jsonl").open()]
    assert len(rows) + stages["label"]["metrics"]["ties"] == 40 and list(stages) == ["label", *ALL]
    assert all(row["scores"][row["best"][0]] == max(row["scores"]) and row["labelled_by"] == "model" for row in rows)


def test_chat_data_runs_through_every_stage(project, models):
    def turn(role, text):
        return [{"role": role, "content": text}]

    rows = [
        {key: turn("user" if key == "prompt" else "assistant", text) for key, text in row.items()} for row in pairs(60)
    ]
    project.set(model=str(models("llama", "chat")), data__preferences=project.write("chat.jsonl", rows), promote={})
    assert list(project.stages()) == [*ALL, "promote"]


def test_with_one_empty_prompt_evaluation_says_that_none_is_held_out(project):
    run = project.set(data={}, reward={"scorer": VOWELS})("run", "--json")
    assert not run.json["stages"]["evaluate"]["metrics"]["held_out"] and "too few prompts" in run.err


def test_a_useless_reward_model_ends_the_run_before_tuning(project):
    rows = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in pairs(30, seed=1)]
    project.set(data__validation=project.write("dev.jsonl", rows), reward__min_accuracy=0.6)
    project("run").refused("reward.min_accuracy")
    assert not (project.folder / "trimtab-store/tune-policy").exists()
    assert project.runs()[-1].info.status == "FAILED"
    assert json.loads(project("run", "--json").out)["verdict"] == "Failed in start", "no GPU is woken for it"
    assert project.set(reward__min_accuracy=0).rerun() == ALL[2:]


def test_a_very_long_config_value_is_kept_among_the_artifacts(project):
    word = "x" * 10_000
    run_id = project.set(evaluate__judge={"contains": [word]}).run("--until", "tokenize")["run_id"]
    assert project.mlflow.get_run(run_id).data.params["seed"] == "0"
    assert word in Path(project.mlflow.download_artifacts(run_id, "config.yaml", str(project.folder))).read_text()


def test_init_writes_a_config_that_runs_and_overwrites_nothing(tmp_path, models, database):
    assert trimtab("init", tmp_path / "new").status == 0
    trimtab("init", tmp_path / "new").refused("exists already")
    classifier = models("bert", labels="NEGATIVE+POSITIVE")
    sets = [f"model={models()}", f"tracking_uri={database}", "label.comparisons=16", "policy.steps=1"]
    sets += [f"{scorer}.classifier={classifier}" for scorer in ("label.scorer", "evaluate.judge")]
    run = trimtab("run", tmp_path / "new/trimtab.yaml", *(word for value in sets for word in ("--set", value)))
    assert run.status == 0 and "Share of positive samples" in run.out, run.err


@pytest.mark.parametrize("method", ["rloo", "grpo"])
def test_the_starter_takes_another_method_with_one_override(tmp_path, method):
    assert trimtab("init", tmp_path).status == 0
    assert read_config(tmp_path / "trimtab.yaml", [f"policy.method={method}"]).policy.method == method


def test_a_scorer_may_move_between_runs(project):
    project.scored_by().run("--until", "normalize")
    (project.folder / "scorers.py").rename(project.folder / "moved.py")
    assert project.set(reward__scorer={"function": "moved.py:vowels"}).rerun() == ["tune-policy", "evaluate"]


def test_validate_estimates_memory_and_lora_lowers_it(project, models):
    folder = shutil.copytree(models(), project.folder / "large")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"n_embd": 2048, "n_layer": 20}))  # a billion parameters
    project.set(model="large")
    full, lora = (
        project("validate", "--json", "--set", f"policy.lora_rank={n}").json["memory_gb"] for n in ("null", 8)
    )
    assert 16 < full["train-reward"] < 16 + 8 < full["tune-policy"] < 30
    assert 8 < lora["tune-policy"] < full["tune-policy"] - 15
