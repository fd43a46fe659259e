"""The built-in sampler against plain transformers."""

import random
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.devices import ROUNDING
from tests.learners import rolled_out
from tests.models.test_models import ARCHITECTURES, policy_of, random_ids
from trimtab.data.content import Prompt
from trimtab.sampling.sampler import sample
from trimtab.training.randomness import generator


def plain_logprobs(lm, prompt, response, temperature):
    logits = lm(torch.tensor([prompt + response], device=lm.device)).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(response)), response]


@pytest.mark.parametrize(("architecture", "config"), ARCHITECTURES)
def test_cached_sampling_and_rereading_equal_the_full_forward_pass(models, architecture, config):
    folder, rng = models(architecture, **config), random.Random(0)
    policy = policy_of(folder, temperature=0.5, stop=("e", "a"), stop_after=2)
    policy.value_head.weight.data.normal_()
    prompts = [Prompt("", random_ids(rng, size, size)) for size in (3, 30, 1, 7) for _ in range(3)]
    samples = sample(policy, prompts, generator(0))
    assert len(set(samples.mask.sum(1).tolist())) > 1, "some rows must finish early"

    plain, reading = AutoModelForCausalLM.from_pretrained(folder).to(policy.device), policy.read(samples)
    for row, (prompt, ids) in enumerate(zip(prompts, samples.ids(), strict=True)):
        wanted = plain_logprobs(plain, prompt.ids, ids, 0.5)
        torch.testing.assert_close(samples.logp[row, : len(ids)], wanted, atol=ROUNDING, rtol=0)
    torch.testing.assert_close(reading.logp, samples.logp, atol=ROUNDING, rtol=0)
    torch.testing.assert_close(reading.values, samples.values, atol=5 * ROUNDING, rtol=0)


def test_samples_follow_the_softmax_whatever_the_generation_config_says(models, tmp_path):
    folder = shutil.copytree(models(), tmp_path / "greedy")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "repetition_penalty": 1.5}')
    policy = policy_of(folder, max_new_tokens=1, temperature=0.2, batch_size=20_000)
    counts = sample(policy, [Prompt("", [5, 6])] * 20_000, generator(0)).tokens[:, 0].bincount(minlength=310)
    wanted = (policy.lm(torch.tensor([[5, 6]], device=policy.device)).logits[0, -1] / 0.2).softmax(0)
    assert wanted.max() < 0.9
    assert (counts / 20_000 - wanted).abs().sum() / 2 < 0.04


def test_the_sampling_batch_size_changes_no_sample(models):
    prompts = [Prompt("", random_ids(random.Random(n), 1, 9)) for n in range(7)]
    few, many = (sample(policy_of(models(), batch_size=size), prompts, generator(0)) for size in (2, 64))
    assert few.texts == many.texts


def test_a_response_ends_with_its_first_counting_stop_token(models):
    policy = policy_of(models(), stop=("e", "d"), stop_after=3)
    samples = sample(policy, [Prompt("", [5])] * 200, generator(0))
    for ids, finished in zip(samples.ids(), samples.finished.tolist(), strict=True):
        stops = [place for place, token in enumerate(ids) if token in policy.stop_tokens and place >= 3]
        assert stops == ([len(ids) - 1] if finished else [])
        assert finished or len(ids) == 8 or ids[-1] == 0
    assert 0 < samples.finished.sum() < 200


def test_the_end_token_is_an_action_with_a_log_probability(models):
    samples = sample(policy_of(models()), [Prompt("", [5])] * 300, generator(0))
    ended = (samples.tokens == 0) & samples.mask
    assert ended.sum() == samples.finished.sum() > 0
    assert (samples.logp[ended] < 0).all()


def test_in_bf16_the_first_ratio_is_still_one(models):
    policy = policy_of(models(), "bf16")
    samples = rolled_out(policy, [Prompt("", [5, 6])] * 4, generator(0))
    torch.testing.assert_close(policy(samples).logp, samples.logp, atol=ROUNDING / 20, rtol=0)
    torch.testing.assert_close(policy_of(models()).read(samples).logp, samples.logp, atol=0.1, rtol=0)
