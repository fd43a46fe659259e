"""Which engines a config may name."""

import sys
from dataclasses import replace

import pytest

from trimtab.config.core import Generation
from trimtab.models.policy import Policy
from trimtab.models.policy_files import base_policy, load_policy, save_policy
from trimtab.sampling.sampler import sample
from trimtab.training.randomness import generator


@pytest.fixture(autouse=True)
def without_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)


@pytest.fixture
def with_cli(project):
    return project.set(generation__engine="vllm")


def test_validate_refuses_an_engine_that_is_not_installed(with_cli):
    with_cli("validate").refused("vLLM is not installed", "extra")


def test_validate_refuses_another_engine_for_a_method_that_steers(with_cli):
    texts = with_cli.write("texts.jsonl", [{"text": f"the food was good {n}"} for n in range(20)])
    with_cli.set(policy={"method": "ilql"}, data__texts=texts)("validate").refused("steers", "engine: builtin")


def test_a_steered_champion_keeps_the_built_in_engine(models):
    class Steered(Policy):
        def next_token_scores(self, logits, states):
            return -logits

    policy = base_policy(models(), "{prompt}", Generation(max_new_tokens=24), "fp32", kind=Steered)
    wanted = sample(policy, [policy.codec.prompt("we")], generator(0))
    policy.generation = replace(policy.generation, engine="vllm")
    assert sample(policy, wanted.prompts, generator(0)).texts == wanted.texts


def test_a_model_that_was_tuned_with_vllm_is_served_without_it(models, tmp_path):
    save_policy(base_policy(models(), "{prompt}", Generation(engine="vllm", max_new_tokens=24), "fp32"), tmp_path)
    policy = load_policy(tmp_path)
    assert sample(policy, [policy.codec.prompt("we")], generator(0)).mask.any()
