"""Shortcuts into the training core."""

from dataclasses import replace

import torch

from trimtab.config.core import Generation, MemorySettings
from trimtab.config.sizing import Workload
from trimtab.methods.base import Task
from trimtab.models.policy_files import base_policy
from trimtab.rollouts.source import RolloutSource
from trimtab.scorers.base import Completions, from_function
from trimtab.training.randomness import generator

LORA = MemorySettings(lora_rank=4)
TINY = Workload(parameters=1, rows=1024, reward_is_learned=True)


def planned(settings, workload=TINY):
    """Fill in what the plan would, by default for a tiny model with a learned reward."""
    choices = settings.choices(workload)
    return replace(settings, **{name: each.value for name, each in choices.items() if getattr(settings, name) is None})


def learner_of(policy, prompts, reward, settings, constraints=(), features=()):
    """`reward` is a plain function of prompts and responses, or None."""
    return planned(settings).build(Task(policy, prompts, reward and from_function(reward), 0, constraints, features))


def ilql_on(policy, episodes, settings):
    """ILQL on episodes as they are, with no end token added."""
    return planned(settings).build(Task(policy, [], None, 0, rows=Rows(episodes)))


def scores_of(scorer, prompts, responses):
    return scorer(Completions(prompts, responses)).values


class Rows(list):
    """Records that are ready as they are, in place of a table."""

    def map(self, _):
        return self


def rolled_out(policy, prompts, rng):
    """Unscored rollouts, as training samples them."""
    return RolloutSource(policy.generation, {}).roll_out(policy, prompts, rng)


def adapted(folder, settings, precision="fp32"):
    """A policy whose adapters, if it has any, are not zero."""
    policy = base_policy(folder, "{prompt}", Generation(max_new_tokens=5), precision, settings)
    for name, weight in policy.named_parameters():
        if "lora_B" in name:
            weight.data.copy_(0.02 * torch.randn(weight.shape, generator=generator(name)))
    return policy
