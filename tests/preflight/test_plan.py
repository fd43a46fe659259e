"""A config of three lines gets settings that suit its model and its data."""

import json
import random

import pytest

import trimtab as api
from tests.project import VOWELS
from tests.tiny import GOOD, PLAIN, sentence
from trimtab.config.schema import Config
from trimtab.preflight.plan import DataFacts, Facts, make_plan
from trimtab.stages.catalog import stages_of

CHECKER = {"data": {"prompts": "p"}, "reward": {"scorer": {"answer": "a"}}}
TASKS = {
    "sft": {"data": {"demonstrations": "d"}},
    "dpo": {"data": {"preferences": "p"}, "policy": {"method": "dpo"}},
    "grpo": CHECKER | {"policy": {"method": "grpo"}},
    "ppo": {"data": {"preferences": "p"}},
}
# In full at 1 B, 8 B and 70 B, and then with LoRA. docs/plan.md names the recipes.
PUBLISHED = {
    "sft": [(3e-5, 1e-3), (5e-6, 2e-5), (2e-6, 2e-6), (1e-4, 7.5e-4)],
    "dpo": [(1e-6, 2.5e-6), (5e-7, 1e-6), (2e-7, 2e-7), (5e-6, 1e-5)],
    "grpo": [(5e-7, 5e-6), (3e-7, 1e-6), (1e-7, 2e-6), (1e-5, 8e-5)],
}


def planned(sections, rows=400, parameters=135e6, context=8192, prompt=40, response=100):
    """Return the planned config, for data that has these numbers."""
    config = Config.model_validate({"name": "n", "model": "m", **sections})
    data = {
        role: DataFacts(rows, rows, prompt, prompt + response, response * (role != "prompts"), 0, 0, 0, 0)
        for role in sections["data"].keys() & {"demonstrations", "preferences", "prompts"}
    }
    return make_plan(config, Facts(parameters, parameters, context, True, data), stages_of(config)).config


def values(result):
    assert all(choice["why"] for choice in result["plan"].values())
    return {path: choice["value"] for path, choice in result["plan"].items()}


def questions(count, words=3):
    rng = random.Random(0)
    return [{"question": f"{n} {sentence(rng, PLAIN, 2)}?", "answer": sentence(rng, GOOD, words)} for n in range(count)]


@pytest.fixture
def bare(project, models):
    """A project with a chat model and no settings."""
    project.config = {key: project.config[key] for key in ("name", "tracking_uri", "precision")}
    return project.set(model=str(models("llama", "chat", max_position_embeddings=2048)))


@pytest.mark.parametrize("task", PUBLISHED)
@pytest.mark.parametrize(("size", "parameters"), [(0, 1.0e9), (0, 1.24e9), (1, 7.2e9), (1, 8.03e9), (2, 70.6e9)])
def test_rates_for_large_models_lie_in_the_published_ranges(task, size, parameters):
    section = "sft" if task == "sft" else "policy"
    for rank, (low, high) in ((None, PUBLISHED[task][size]), (16, PUBLISHED[task][-1])):
        sections = TASKS[task] | {section: TASKS[task].get(section, {}) | {"lora_rank": rank}}
        assert low <= getattr(planned(sections, parameters=parameters), section).learning_rate <= high


def test_few_responses_are_sampled_where_nothing_scores_them():
    judged = TASKS["sft"] | {"evaluate": {"judge": VOWELS}}
    assert [planned(each).evaluate.samples for each in (TASKS["sft"], TASKS["dpo"])] == [32, 32]
    assert [planned(each).evaluate.samples for each in (judged, TASKS["grpo"], TASKS["ppo"])] == [256] * 3


def test_steps_and_batch_grow_with_the_prompts_up_to_a_ceiling():
    policies = [planned(TASKS["grpo"], rows).policy for rows in (50, 400, 7000, 10**6, 10**8)]
    sizes = [(each.steps, each.batch_size) for each in policies]
    assert sizes == [(32, 32), (64, 32), (256, 256), (1024, 512), (1024, 512)]


@pytest.mark.parametrize("task", TASKS)
def test_a_few_more_rows_seldom_change_the_plan(task):
    counts = [int(10 ** random.Random(seed).uniform(2, 6)) for seed in range(200)]
    assert sum(planned(TASKS[task], rows) != planned(TASKS[task], int(rows * 1.01)) for rows in counts) <= 6


@pytest.mark.parametrize(
    ("task", "lengths", "wanted"),
    [
        ("sft", {"response": 100}, (128, 512)),
        ("sft", {"response": 3}, (16, 512)),
        ("sft", {"response": 900, "prompt": 400}, (1024, 2048)),
        ("sft", {"response": 900, "prompt": 400, "context": 1024}, (512, 1024)),
        ("grpo", {}, (512, 1024)),
        ("grpo", {"context": 1024, "prompt": 700}, (256, 1024)),
    ],
)
def test_lengths_fit_the_data_and_the_model(task, lengths, wanted):
    config = planned(TASKS[task], **lengths)
    assert (config.generation.max_new_tokens, config.data.max_length) == wanted


@pytest.mark.parametrize(
    ("scorer", "kl_coef"),
    [
        ({"answer": "a"}, 0),
        (VOWELS, 0),
        ({"reward_model": "m"}, 0.1),
        ({"sum": {"a": {"scorer": {"answer": "a"}}, "b": {"scorer": {"classifier": "m", "label": "yes"}}}}, 0.1),
    ],
)
def test_only_a_learned_reward_pays_for_kl_and_tied_groups_are_skipped_where_that_is_exact(scorer, kl_coef):
    policy = planned(TASKS["grpo"] | {"reward": {"scorer": scorer}}).policy
    assert (policy.kl_coef, policy.skip_tied_groups) == (kl_coef, not kl_coef)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({}, {"group_baseline": True, "gae_lambda": 1, "kl_coef": 0.1}),
        ({"batch_size": 7}, {"group_baseline": False, "samples_per_prompt": 1}),
        ({"batch_size": 8, "samples_per_prompt": 3}, {"group_baseline": False}),
        ({"method": "rloo", "samples_per_prompt": 3}, {"batch_size": 30}),
        ({"method": "rloo", "batch_size": 6}, {"samples_per_prompt": 2}),
        ({"method": "grpo", "kl_coef": 0, "steps": 40}, {"skip_tied_groups": True}),
    ],
)
def test_the_users_values_win_and_the_rest_fit_them(given, wanted):
    policy = planned(TASKS["ppo"] | {"policy": given}).policy
    assert {name: getattr(policy, name) for name in given | wanted} == given | wanted


def test_a_checkers_column_is_no_response_and_plain_questions_get_the_template(bare):
    bare.set(data={"prompts": bare.write("rows.jsonl", questions(40))}, reward={"scorer": {"answer": "answer"}})
    result = bare.set(policy={"method": "grpo"})("validate", "--json").json
    assert values(result)["generation.max_new_tokens"] == 512
    assert result["data"]["prompts"]["rendered"] == f"<|start|>user: {questions(1)[0]['question']}<|end|>assistant:"
    assert "generation.max_new_tokens: 512" in bare("validate").out


@pytest.mark.parametrize(
    ("prompt", "response", "template", "rendered"),
    [
        ("we?", " good", "{prompt}", "<|start|>user: we?<|end|>assistant:⟦ good<|end|>⟧"),
        ("we", "good", "food: {prompt}", "<|start|>user: food: we<|end|>assistant:⟦ good<|end|>⟧"),
        ("is <|end|> it?", "good", "{prompt}", "<|start|>user: is <|end|> it?<|end|>assistant:⟦ good<|end|>⟧"),
        ("the food was", " good", "{prompt}", "<|start|>the food was⟦ good<|end|>⟧"),
        (
            "<|start|>user: we<|end|>assistant:",
            " good<|end|>\n",
            "{prompt}",
            "<|start|>user: we<|end|>assistant:⟦ good<|end|>⟧",
        ),
        ("we", " good", "user: {prompt}<|end|>assistant:", "<|start|>user: we<|end|>assistant:⟦ good<|end|>⟧"),
    ],
)
def test_plain_rows_get_the_chat_template_once_unless_they_continue_a_text(bare, prompt, response, template, rendered):
    row = {"prompt": prompt, "completion": response, "chosen": response, "rejected": " bad"}
    data = dict.fromkeys(("demonstrations", "preferences"), bare.write("rows.jsonl", [row]))
    report = bare.set(data=data | {"prompt_template": template}, policy={"method": "dpo"}).validate()
    assert report["demonstrations"]["rendered"] == report["preferences"]["rendered"] == rendered


def test_prompts_that_leave_no_room_for_a_response_are_counted(project):
    prompts = project.write("long.jsonl", [{"prompt": "we " * words} for words in (3, 4, 70, 80)])
    report = project.scored_by(data__prompts=prompts, generation__max_new_tokens=48).validate()
    assert report["prompts"]["truncated"] == 2


def test_a_run_logs_its_plan_and_the_same_values_set_by_hand_find_its_work(bare):
    bare.set(data={"demonstrations": bare.write("rows.jsonl", questions(60))}, evaluate={"samples": 4})
    ended = bare("run", "--json")
    plan = values(ended.json)
    assert plan == values(bare("validate", "--json").json) and "sft.learning_rate: 0.0001" in ended.err
    assert "to go" in ended.err
    params = bare.runs()[0].data.params
    assert all(params[path] == (value if isinstance(value, str) else json.dumps(value)) for path, value in plan.items())
    by_hand = bare.run(*(f"--set={path}={json.dumps(value)}" for path, value in plan.items()))
    assert by_hand["plan"] == {} and all(stage["cached"] for stage in by_hand["stages"].values())
    assert "sft" in bare.rerun("--set", "sft.epochs=1")

    tuned = api.tune(bare.config["model"], demonstrations=questions(60))
    assert values({"plan": tuned.plan}) == plan


def test_scorers_still_get_plain_prompts_as_text_and_the_model_is_asked_as_it_was_tuned(models, tmp_path):
    seen = []

    def reward(prompts, completions, **_):
        seen.extend([*prompts, *completions])
        return [len(text) for text in completions]

    settings = {"steps": 1, "batch_size": 8, "generation": {"max_new_tokens": 4}, "normalize_samples": 0}
    api.tune(models("llama", "chat"), ["we?"], reward=reward, prompt_template="it {prompt}", **settings).save(tmp_path)
    assert seen[0] == "it we?" and all(isinstance(each, str) for each in seen)
    tuned = api.load(tmp_path)
    assert tuned.generate("we?") == tuned.generate([{"role": "user", "content": "it we?"}])


def test_a_run_gets_the_memory_settings_that_it_needs_and_they_are_in_no_key(project, monkeypatch):
    project.set(data={"demonstrations": project.write("rows.jsonl", questions(30))}, reward={}, policy={})
    peaks = "trimtab.preflight.memory_estimate.Estimator.peak"
    monkeypatch.setattr(
        peaks, lambda _, config, stage: 1e15 * (stage == "sft" and not config.sft.gradient_checkpointing)
    )
    assert values(project.run("--until", "sft"))["sft.gradient_checkpointing"] is True
    assert project.runs()[0].data.params["sft.gradient_checkpointing"] == "true"
    assert project.rerun("--until", "sft", "--set", "sft.gradient_checkpointing=false") == []
