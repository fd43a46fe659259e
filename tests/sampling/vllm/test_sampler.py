"""The vLLM sampler on real vLLM, on a GPU or on its CPU backend."""

import random
from dataclasses import replace
from importlib.util import find_spec
from statistics import fmean
from unittest.mock import Mock

import pytest
import torch

from tests.learners import learner_of, rolled_out
from tests.sampling.vllm.test_weights import perturbed
from tests.tiny import PLAIN, sentence, share_of_vowels
from trimtab.config.core import Generation
from trimtab.data.content import Prompt
from trimtab.errors import InputError
from trimtab.methods.rloo import RLOOSettings
from trimtab.models.policy_files import base_policy
from trimtab.sampling.sampler import sample
from trimtab.sampling.vllm import engine, sampler
from trimtab.sampling.vllm.weights import checkpoint_weights
from trimtab.tracking.events import Metrics
from trimtab.training.loop import train
from trimtab.training.randomness import generator

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")

VLLM = Generation(engine="vllm", max_new_tokens=8)
PROMPTS = [Prompt("", list(range(5, 5 + size))) for size in (3, 30, 1, 7) for _ in range(3)]
WIDE = {"hidden_size": 128}  # vLLM's kernels need attention heads at least 32 wide


@pytest.fixture(scope="module", autouse=True)
def engine_shut_down():
    yield
    engine.shut_down()


@pytest.fixture
def folder(models):
    return models("llama", **WIDE)


def policy_of(folder, **settings):
    return base_policy(folder, "{prompt}", replace(VLLM, **settings), "fp32")


def gap(policy):
    samples = rolled_out(policy, PROMPTS, generator(0))
    return samples.gaps.abs().sum() / samples.mask.sum()


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3", "llama"])
def test_one_engine_follows_whichever_weights_or_adapters_it_is_given(models, architecture):
    folder, engines = models(architecture, **WIDE, **({"head_dim": 32} if architecture == "qwen3" else {})), set()
    for lora_rank in (None, 2):
        policy, reference = perturbed(folder, replace(VLLM, temperature=0.7), lora_rank)
        samples = sample(policy, PROMPTS, generator(0))
        assert (reference.read(samples).logp - samples.logp).abs().mean() > 0.03, "stale weights would show"
        assert gap(policy) < 2e-3 and gap(reference) < 2e-3
        engines |= set(engine._engines.values())
    assert len(engines) == 1


def test_samples_follow_the_softmax(folder):
    policy = policy_of(folder, max_new_tokens=1, temperature=0.3)
    counts = sample(policy, [Prompt("", [5, 6])] * 2000, generator(0)).tokens[:, 0].bincount(minlength=310)
    wanted = (policy.lm(torch.tensor([[5, 6]], device=policy.device)).logits[0, -1] / 0.3).softmax(0)
    assert wanted.max() < 0.9
    assert (counts / 2000 - wanted).abs().sum() / 2 < 0.1


def test_each_token_of_a_response_has_random_numbers_of_its_own(folder):
    """Noise that was used again would make a response repeat its first token."""
    tokens = sample(policy_of(folder, max_new_tokens=2, temperature=2), [Prompt("", [5])] * 300, generator(0)).tokens
    assert (tokens[:, 0] == tokens[:, 1]).sum() < 8


def test_a_response_depends_on_the_seed_and_its_row_alone(folder):
    policy = policy_of(folder)
    texts = sample(policy, PROMPTS, generator(0)).texts
    assert len(set(texts)) == len(texts)
    assert sample(policy, PROMPTS[:5], generator(0)).texts == texts[:5]
    assert not set(sample(policy, PROMPTS, generator(1)).texts) & set(texts)


@pytest.mark.parametrize("rules", [{}, {"stop": ("e", "d"), "stop_after": 3}, {"stop": ("od", "as", "e s", "er")}])
def test_responses_end_as_the_built_in_samplers_do(folder, rules):
    """Greedy decoding gives both engines the same tokens."""
    rng, policy = random.Random(0), policy_of(folder, max_new_tokens=12, temperature=0, **rules)
    policy.add_end_tokens(list(range(100, 110)))
    prompts = [policy.codec.prompt(sentence(rng, PLAIN, 3)) for _ in range(64)]
    found = sample(policy, prompts, generator(0))
    policy.generation = replace(policy.generation, engine="builtin")
    wanted = sample(policy, prompts, generator(0))
    assert 0 < wanted.finished.sum() < len(prompts)
    assert (found.texts, found.ids()) == (wanted.texts, wanted.ids())
    assert found.finished.tolist() == wanted.finished.tolist()


@pytest.mark.parametrize(("lora_rank", "rate"), [(None, 0.002), (16, 0.005)])
def test_rloo_raises_the_reward_as_it_does_with_the_built_in_sampler(folder, lora_rank, rate):
    def gain(name, seed):
        settings = RLOOSettings(steps=30, learning_rate=rate, schedule="constant", kl_coef=0.001, lora_rank=lora_rank)
        generation = replace(VLLM, engine=name, max_new_tokens=4)
        policy, events = base_policy(folder, "{prompt}", generation, "fp32", settings), []
        prompts = [policy.codec.prompt(word) for word in PLAIN[:3]]
        train(learner_of(policy, prompts, share_of_vowels, settings), seed, events.append)
        steps = [event.values for event in events if isinstance(event, Metrics)]
        assert name == "builtin" or all(0 < step["sampler_gap"] < 2e-3 for step in steps)
        return fmean(step["reward"] for step in steps[-5:]) - fmean(step["reward"] for step in steps[:2])

    # A run settles on whichever word it finds first, so two seeds of one engine can differ twofold.
    found, wanted = (fmean(gain(name, seed) for seed in range(3)) for name in ("vllm", "builtin"))
    assert found > wanted / 2 > 0.15


def test_an_engine_that_disagrees_with_the_policy_is_refused(folder, monkeypatch):
    def without_the_head(lm):
        return (each for each in checkpoint_weights(lm) if "lm_head" not in each[0])

    engine.shut_down()
    monkeypatch.setattr(sampler, "checkpoint_weights", without_the_head)
    with pytest.raises(InputError, match="vLLM and transformers disagree"):
        sample(policy_of(folder), PROMPTS, generator(0))


def test_a_prompt_that_the_cache_cannot_hold_is_refused(models):
    policy = policy_of(models("llama", **WIDE, max_position_embeddings=20_000), batch_size=1)
    with pytest.raises(InputError, match=r"Raise generation\.batch_size"):
        sample(policy, [Prompt("", [5] * 10_000)], generator(0))
    assert gap(policy) < 2e-3


def test_an_interrupted_batch_leaves_nothing_behind(folder, monkeypatch):
    policy = policy_of(folder)
    wanted = sample(policy, PROMPTS, generator(0)).texts
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sampler.VllmSampler, "_has_ended", Mock(side_effect=KeyboardInterrupt))
        sample(policy, PROMPTS, generator(1))
    assert sample(policy, PROMPTS, generator(0)).texts == wanted


def test_in_bf16_the_gap_is_that_of_rounding(folder):
    assert 0 < gap(perturbed(folder, VLLM, lora_rank=2, precision="bf16")[0]) < 0.05
