"""`validate` estimates every stage, and proposes settings that fit. benchmarks/memory.py measures the real peaks."""

import gc
import json
import shutil
import weakref

import pytest

from tests.project import VOWELS
from trimtab.models import loading
from trimtab.preflight.memory_plan import _bytes

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}
WEIGHTS_GB = 16.06  # 8.03 billion, in bf16


@pytest.fixture
def large(project, models):
    """A project on one GPU, with a model's config and tokenizer but none of its weights."""
    folder = shutil.copytree(models("llama"), project.folder / "large", ignore=shutil.ignore_patterns("model*"))
    config = json.loads((folder / "config.json").read_text()) | LLAMA_8B | {"dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    project.set(model="large", precision="auto", platform={"image": "trimtab", "gpus": 1})
    return project.set(generation__max_new_tokens=256, policy__batch_size=64)


def validated(project, settings=None):
    flags = [f"--set={path}={json.dumps(value)}" for path, value in (settings or {}).items()]
    return project("validate", "--json", *flags).json


def test_every_stage_is_estimated_and_those_that_do_not_train_hold_one_model(large):
    result = validated(large.set(evaluate__judge={"reward_model": "large"}, promote={}))
    assert list(result["memory_gb"]) == result["stages"]
    assert all(
        WEIGHTS_GB < result["memory_gb"][stage] < 1.5 * WEIGHTS_GB for stage in ("normalize", "evaluate", "promote")
    )
    assert result["memory_gb"]["train-reward"] > 7 * WEIGHTS_GB
    assert list(result["does_not_fit"]) == ["train-reward", "tune-policy"]
    assert any("--set policy.lora_rank=16" in warning for warning in result["warnings"])


def test_the_proposed_settings_fit(large):
    shortfall = validated(large.scored_by())["does_not_fit"]["tune-policy"]
    settings = shortfall["settings"]
    assert "policy.lora_rank" in settings and "policy.fsdp" not in settings
    assert validated(large, settings)["memory_gb"]["tune-policy"] <= shortfall["available_gb"]


def test_the_plan_shards_a_model_that_needs_it_unless_the_user_says_no(large):
    result = validated(large.scored_by(platform__gpus=8, platform__nodes=2))
    assert result["plan"]["policy.fsdp"]["value"] and not result["does_not_fit"]
    refused = validated(large, {"policy.fsdp": False})
    assert "policy.fsdp" not in refused["plan"]
    assert refused["does_not_fit"]["tune-policy"]["settings"]["policy.fsdp"]


@pytest.mark.parametrize(("nodes", "gigabytes"), [(1, 68), (4, 55)])  # to load on eight ranks, and to publish
def test_the_host_of_a_sharded_model_must_have_room(large, nodes, gigabytes):
    large.scored_by(platform__gpus=8, platform__nodes=nodes, policy__fsdp=True)
    for memory, is_short in ((gigabytes, True), (gigabytes + 2, False)):
        warnings = validated(large, {"platform.memory": f"{memory}G"})["warnings"]
        assert any("of its host" in warning for warning in warnings) == is_short


def test_a_model_larger_than_the_gpu_gets_no_proposal(large):
    shortfalls = validated(large.scored_by(platform__stages={"evaluate": {"gpu_memory": "16G"}}))["does_not_fit"]
    assert shortfalls["evaluate"] == {"available_gb": 16.0, "settings": None, "memory_gb": None}
    assert "normalize" not in shortfalls


@pytest.mark.parametrize("key", ["evaluate.samples", "policy.batch_size", "normalize.samples"])
def test_an_absurd_count_is_refused_or_shown_not_to_fit(project, key):
    ended = project.scored_by()("validate", "--json", f"--set={key}={10**9}")
    if ended.status:
        ended.refused(key)
    else:
        assert [each["settings"] for each in ended.json["does_not_fit"].values()] == [{key: 4096}]


def test_kubernetes_quantities_are_read():
    assert list(map(_bytes, ["80Gi", "1.5G", "512Mi", "100", "2k"])) == [80 * 2**30, 1.5e9, 2**29, 100, 2000]


def test_no_stage_outside_training_holds_two_models(project, models, monkeypatch):
    alive, most, load = weakref.WeakSet(), [], loading._load

    def counted(*arguments, **keywords):
        gc.collect()
        alive.add(model := load(*arguments, **keywords))
        most.append(len(alive))
        return model

    monkeypatch.setattr(loading, "_load", counted)
    scorer = {"reward_model": str(models(labels="score"))}
    project.scored_by(VOWELS).set(reward={}, label={"scorer": scorer, "comparisons": 40}, promote={"samples": 8})
    project.set(evaluate__judge=scorer, monitor__checks=0, policy__steps=1)
    for stage, limit in {"normalize": 1, "tune-policy": 2, "promote": 1}.items():
        most.clear()
        project.run("--until", stage)
        assert max(most) == limit, stage
