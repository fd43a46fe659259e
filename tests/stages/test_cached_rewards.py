"""`cache-rewards` and ILQL."""

import json
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest
from sentence_transformers import SentenceTransformer

import trimtab as api
from tests import tiny
from tests.learners import scores_of
from tests.project import VOWELS, texts, trimtab
from trimtab.data.sources import Sources
from trimtab.scorers.learned import SimilaritySpec
from trimtab.scorers.loading import Scorers
from trimtab.stages import cache_rewards

POLICY = {
    "method": "ilql",
    "steps": 40,
    "head_width": 32,
    "head_learning_rate": 0.02,
    "betas": [0, 8],
    "sweep_every": 20,
}


@pytest.fixture
def offline(project):
    corpus = project.write("texts.jsonl", [*texts(99), {"text": "naïve café 🍰 好"}])
    return project.set(data={"texts": corpus}, reward={"scorer": VOWELS}, policy=POLICY)


def cache(project, *words):
    return project.stages("--until", "cache-rewards", *words)["cache-rewards"]


def rows_of(stage):
    return pq.read_table(stage["uri"]).to_pylist()


@pytest.mark.parametrize("per_token", [True, False])
def test_stored_rewards_add_up_to_the_normalised_score(offline, per_token):
    offline.set(data__preferences="pairs.jsonl", reward={}, cache__per_token=per_token)
    stages = offline.stages("--until", "cache-rewards")
    cached = stages["cache-rewards"]
    rows = datasets.load_dataset("parquet", data_dir=cached["uri"], split="train", cache_dir=offline.folder / "hf")
    scored = trimtab("score", stages["normalize"]["uri"], offline.folder / "texts.jsonl").lines
    assert list(rows["text"]) == [row["text"] for row in scored]
    for row, whole in zip(rows, scored, strict=True):
        assert len(row["rewards"]) == len(row["input_ids"]) and any(row["rewards"][:-1]) == per_token
        assert cached["metrics"]["offset"] + sum(row["rewards"]) == pytest.approx(whole["score"], abs=1e-3)


def test_new_rows_cost_only_themselves_even_when_gain_and_bias_move(offline):
    old = [json.loads(line) for line in (offline.folder / "texts.jsonl").open()]
    first = cache(offline)
    offline.write("texts.jsonl", texts(5, seed=1) + old + texts(5, seed=2))
    second = cache(offline, "--set", "normalize.std=3")
    assert (first["metrics"]["scored_rows"], second["metrics"]["scored_rows"]) == (100, 10)
    from_nothing = cache(offline, "--set", "normalize.std=3", "--set", "store=other")
    assert rows_of(second) == rows_of(from_nothing) and rows_of(second)[5:105] != rows_of(first)


def test_each_part_of_the_key_misses_the_cache(offline, models):
    encoder = offline.folder / "encoder"
    tiny.save_model(encoder, "bert", labels="no+yes")
    offline.write("texts.jsonl", texts(20))
    offline.set(reward__scorer={"similarity": "encoder", "review": "good food"})
    assert cache(offline)["metrics"]["scored_rows"] == 20
    assert cache(offline, "--set", "seed=1")["metrics"]["scored_rows"] == 0
    assert cache(offline, "--set", f"model={models(seed=1)}")["metrics"]["scored_rows"] == 0, "the same tokenizer"
    changes = ["reward.scorer.review=bad food", f"model={models(tokenizer='other')}", "data.max_length=4"]
    changes += ["cache.per_token=false", "reward.scorer={classifier: encoder, label: 'yes'}"]
    for change in changes:
        assert cache(offline, "--set", change)["metrics"]["scored_rows"] == 20, change
    tiny.save_model(encoder, "bert", labels="no+yes", seed=1)
    assert cache(offline)["metrics"]["scored_rows"] == 20, "new weights"


def test_similarity_is_the_cosine_of_the_embeddings(models):
    folder = models("bert", labels="no+yes")
    encoder = SentenceTransformer(str(folder))
    wanted = encoder.similarity(*(encoder.encode(text) for text in ("the soup was bad", "good food"))).item()
    scorer = SimilaritySpec(similarity=str(folder), review="good food").load(Scorers(Sources(folder, "")))
    scores = scores_of(scorer, ["the soup", ""], [" was bad", "good food"])
    assert scores == pytest.approx([wanted, 1], abs=1e-5)


def test_an_interrupted_job_keeps_its_shards(offline, monkeypatch):
    monkeypatch.setattr(cache_rewards, "SHARD_ROWS", 30)
    rewards, shards = cache_rewards._Scored.rewards, iter(range(2))
    with monkeypatch.context() as failing:
        failing.setattr(cache_rewards._Scored, "rewards", lambda *given: (next(shards), rewards(*given))[1])
        assert offline("run").status == 1
    assert cache(offline)["metrics"]["scored_rows"] == 40


def test_a_table_may_bring_its_own_rewards(offline):
    offline.write("rated.csv", "Text;Stars\nthe soup was good;5\nwe had bad food;1\nit was fine;3\n")
    offline.set(data={"texts": "rated.csv", "columns": {"reward": "stars"}}, reward={}, policy__steps=1)
    stages = offline.stages()
    assert list(stages) == ["tokenize", "cache-rewards", "tune-policy", "evaluate"]
    assert [sum(row["rewards"]) for row in rows_of(stages["cache-rewards"])] == pytest.approx(
        [1.5**0.5, -(1.5**0.5), 0]
    )


def test_steering_raises_the_reward_and_travels_with_the_model(offline):
    import mlflow

    result = offline.set(evaluate__samples=64, promote={"allow_seen_prompts": True}).run()
    policy, metrics = result["stages"]["tune-policy"], result["stages"]["evaluate"]["metrics"]
    assert metrics["beta_8/reward"] > metrics["beta_0/reward"] + 0.3
    sweeps = offline.mlflow.get_metric_history(result["run_id"], "policy/beta_8/reward")
    assert [point.step for point in sweeps] == [20, 40]
    assert "evaluate/beta_8.json" in [file.path for file in offline.mlflow.list_artifacts(result["run_id"], "evaluate")]

    prompts, model = ["the food"] * 8, api.load(policy["uri"])
    steered, plain = (model.generate(prompts, beta=beta) for beta in (8, 0))
    assert policy["metrics"]["beta"] == 8 and model.generate(prompts) == steered != plain
    file = offline.folder / offline.write("ask.txt", "the food")
    assert [
        row["response"] for row in trimtab("generate", policy["uri"], file, "--samples", 8, "--beta", 0).lines
    ] == plain
    registered = Path(offline.mlflow.download_artifacts(result["run_id"], "model", str(offline.folder)))
    assert mlflow.pyfunc.load_model(str(registered)).predict(prompts, {"seed": 0}) == steered
