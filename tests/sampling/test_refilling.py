"""Refilling freed rows gives the same samples, in fewer passes."""

import random

import pytest
import torch

from tests.devices import ROUNDING
from tests.models.test_models import policy_of, random_ids
from trimtab.data.content import Prompt
from trimtab.models.packing import PACKABLE
from trimtab.sampling.sampler import sample
from trimtab.training.randomness import generator


def sampled(folder, prompts, **generation):
    """Return the samples, and the number of rows in each pass that decoded one token."""
    policy, rows = policy_of(folder, **generation), []
    policy.add_end_tokens(list(range(100, 140)))
    policy.value_head.weight.data.fill_(0.1)
    sample(policy, prompts[:1], generator(0))  # the first call also checks the model
    policy.backbone.get_input_embeddings().register_forward_pre_hook(lambda _, ids: rows.append(ids[0].shape))
    return sample(policy, prompts, generator(0)), [count for count, tokens in rows if tokens == 1]


@pytest.mark.parametrize("architecture", [*PACKABLE, "bloom"])
def test_refilling_gives_the_same_samples(models, architecture):
    rng = random.Random(architecture)
    prompts = [prompt for _ in range(20) for prompt in [Prompt("", random_ids(rng, 1, 12))] * rng.randint(1, 3)]
    rules = rng.choice([{}, {"stop": ("e", "a"), "stop_after": 2}, {"stop": ("od", "as", "er")}])
    plain, _ = sampled(models(architecture), prompts, refill=False, **rules)
    refilled, _ = sampled(models(architecture), prompts, refill=True, batch_size=rng.choice([3, 7, 16]), **rules)
    assert refilled.texts == plain.texts and len(set(plain.mask.sum(1).tolist())) > 3
    for column in ("tokens", "mask", "finished", "logp", "values"):
        torch.testing.assert_close(getattr(refilled, column), getattr(plain, column), atol=ROUNDING, rtol=0)


@pytest.mark.parametrize(("count", "batch_size"), [(1, 1), (5, 1), (3, 8)])
def test_a_response_may_fill_the_whole_context(models, count, batch_size):
    prompts = [Prompt("", [5] * 93)] * count
    plain, _ = sampled(models(), prompts, max_new_tokens=3, refill=False)
    refilled, _ = sampled(models(), prompts, max_new_tokens=3, refill=True, batch_size=batch_size)
    assert refilled.ids() == plain.ids()


def test_the_batch_stays_full_until_no_prompt_waits(models):
    prompts, settings = [Prompt("", [5, 6])] * 64, {"batch_size": 8, "max_new_tokens": 40, "static": False}
    (_, plain), (_, refilled) = (sampled(models(), prompts, refill=refill, **settings) for refill in (False, True))
    assert refilled[0] == 8 and refilled == sorted(refilled, reverse=True)
    assert len(refilled) < 0.6 * len(plain)
