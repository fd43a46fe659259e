"""Best-of-n sampling."""

from collections.abc import Callable

import torch
from torch import Tensor

from trimtab.data.content import Prompt
from trimtab.models.policy import Policy
from trimtab.sampling.sampler import Samples, sample


def best_of_n(
    policy: Policy, prompts: list[Prompt], reward: Callable[[Samples], Tensor], n: int, rng: torch.Generator
) -> list[str]:
    """For each prompt, return the first of n samples that has the top reward."""
    samples = sample(policy, [prompt for prompt in prompts for _ in range(n)], rng)
    best = reward(samples).view(-1, n).argmax(1).tolist()
    return [samples.texts[row * n + index] for row, index in enumerate(best)]
