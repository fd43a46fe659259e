"""Conversations with the real sampler."""

from dataclasses import replace

import pytest
import torch

from trimtab.config.core import Generation
from trimtab.data.content import Prompt
from trimtab.models.policy_files import frozen_policy
from trimtab.rollouts.source import RolloutSource
from trimtab.sampling.sampler import sample
from trimtab.training.randomness import generator


@pytest.fixture
def talk(agent, world):
    environment = world(user="world.py:reply", max_turns=4)
    prompts = [Prompt("A start that all of them share, " + "and" * (row // 2), [], {"patience": 9}) for row in range(6)]

    def rollouts(**generation):
        policy = frozen_policy(agent, "{prompt}", replace(Generation(max_new_tokens=12), **generation), "fp32")
        policy.add_end_tokens(list(range(200, 258)))  # so that random weights end their turns
        sample(policy, [policy.codec.prompt("A policy checks its fast paths once.")], generator(0))
        read = []
        policy.backbone.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
        drawn = RolloutSource(policy.generation, {}, environment=environment).sample(policy, prompts, generator(0))
        return drawn, sum(read), policy

    return rollouts


@pytest.mark.parametrize("generation", [{"refill": False}, {"batch_size": 2}, {"static": True}])
def test_kept_caches_and_batching_change_no_token(talk, generation):
    (kept, _, policy), (other, *_) = talk(), talk(**generation)
    assert kept.counts()["turns"].max() == 4 and kept.ids() == other.ids()
    torch.testing.assert_close(kept.logp, policy.read(kept).logp, atol=1e-4, rtol=0)


def test_a_conversations_earlier_turns_are_not_computed_again(talk):
    (rollouts, kept, _), (_, plain, _) = talk(), talk(refill=False)
    assert kept < sum(rollouts.lengths()) < plain / 2
