"""Before any update, the sampler, the policy and the reference agree."""

import pytest

from tests.learners import learner_of
from tests.tiny import share_of_vowels
from tests.training.test_training import SMALL, logged
from trimtab.config.core import Generation
from trimtab.methods.ppo import PPOSettings
from trimtab.models.policy_files import base_policy


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_ratio_is_one_and_the_kl_zero_at_another_temperature(models, lora_rank):
    settings = PPOSettings(**SMALL | {"steps": 1, "clip": 1e-4, "lora_rank": lora_rank})
    policy = base_policy(models(), "{prompt}", Generation(max_new_tokens=6, temperature=0.5), "fp32", settings)
    [first] = logged(learner_of(policy, [policy.codec.prompt("the food")], share_of_vowels, settings))
    assert first["kl"] == pytest.approx(0, abs=1e-5) and first["clipped"] == 0
