"""The interface of a sampler, and the functions that the rest of the code samples through."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Protocol

import torch
from torch import Tensor

from trimtab.config.core import Generation
from trimtab.config.registry import SAMPLERS
from trimtab.data.batching import INFERENCE_TOKENS
from trimtab.data.content import Prompt
from trimtab.models.policy import Policy, Responses


@dataclass(frozen=True)
class Samples(Responses):
    texts: list[str]
    finished: Tensor  # [rows]: it ended on a stop token or, if there are none, on an end token
    logp: Tensor  # [rows, longest], under the distribution that the tokens were sampled from
    values: Tensor  # [rows, longest]


class Sampler(Protocol):
    def load(self, policy: Policy) -> None:
        """Take the policy's current weights."""

    def sample(self, prompts: Sequence[Prompt], settings: Generation, rng: torch.Generator) -> Samples:
        """Return one response for each prompt, drawn from the plain softmax, with its log-probabilities."""


def sample(policy: Policy, prompts: Sequence[Prompt], rng: torch.Generator) -> Samples:
    """Sample with the engine and the settings in `policy.generation`. Long prompts are truncated on the left."""
    room = policy.codec.room_for_prompt(policy.generation.max_new_tokens)
    prompts = [replace(prompt, ids=policy.codec.keep_end(prompt.ids, room)) for prompt in prompts]
    sampler: Sampler = resolve_name(SAMPLERS[policy.generation.engine])()
    sampler.load(policy)
    return sampler.sample(prompts, policy.generation, rng)


def sample_for_ratios(
    policy: Policy, prompts: Sequence[Prompt], rng: torch.Generator, budget: int = INFERENCE_TOKENS
) -> Samples:
    """Return samples whose log-probabilities can be compared with those of a forward pass."""
    samples = sample(policy, prompts, rng)
    if not (policy.bf16 and policy.samples_own_softmax):
        return samples
    # In bf16, cached decoding and a full forward pass round differently, enough to bias a ratio or a KL.
    logp, values = policy.read(samples, budget)
    return replace(samples, logp=logp, values=values)
