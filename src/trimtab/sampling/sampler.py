"""The interface of a sampler, and the functions that the rest of the code samples through."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Protocol

import torch
from torch import Tensor

from trimtab.config.core import Generation
from trimtab.config.registry import SAMPLERS
from trimtab.data.batching import INFERENCE_TOKENS
from trimtab.data.content import Prompt
from trimtab.data.truncation import fit_prompts
from trimtab.distributed.sharding import gathered_weights
from trimtab.errors import InputError
from trimtab.models.policy import Policy, PolicyOutput, Trajectories

log = logging.getLogger(__name__)

BUILTIN = "builtin"
MAX_IMPORTANCE = 3.0

Reading = Callable[[Trajectories, int], PolicyOutput]  # takes the place of `Policy.read`


@dataclass(frozen=True)
class Samples(Trajectories):
    texts: list[str]
    finished: Tensor  # [rows]: it ended on a stop token or, if there are none, on an end token
    logp: Tensor  # [rows, longest], under the distribution that the tokens were sampled from
    values: Tensor  # [rows, longest]


@dataclass(frozen=True)
class WeightedSamples(Samples):
    """Samples whose `logp` is the policy's own, pi. Another engine draws from q, which differs from pi by rounding."""

    importance: Tensor  # [rows], min(pi / q, MAX_IMPORTANCE); it multiplies the response's loss
    gaps: Tensor  # [rows], the sum of |log pi - log q| over the response's tokens


class Sampler(Protocol):
    def load(self, policy: Policy) -> None:
        """Take the policy's current weights."""

    def sample(self, prompts: Sequence[Prompt], settings: Generation, rng: torch.Generator) -> Samples:
        """Return one response for each prompt, drawn from the plain softmax, with its log-probabilities."""


def sample(policy: Policy, prompts: Sequence[Prompt], rng: torch.Generator) -> Samples:
    """Sample with the engine and the settings in `policy.generation`. Long prompts lose their start."""
    room = policy.codec.room_for_prompt(policy.generation.max_new_tokens)
    prompts = fit_prompts(policy.codec, prompts, room, "Sampling")
    sampler: Sampler = resolve_name(SAMPLERS[_engine_of(policy)])()
    with gathered_weights(policy):
        sampler.load(policy)
        return sampler.sample(prompts, policy.generation, rng)


def sample_for_ratios(
    policy: Policy,
    prompts: Sequence[Prompt],
    rng: torch.Generator,
    budget: int = INFERENCE_TOKENS,
    read: Reading | None = None,
) -> WeightedSamples:
    """Return samples whose log-probabilities can be compared with those of a forward pass."""
    other_engine = _engine_of(policy) != BUILTIN
    with gathered_weights(policy):
        drawn = samples = sample(policy, prompts, rng)
        # In bf16, even cached decoding and a full forward pass round differently, enough to bias a ratio or a KL.
        if other_engine or (policy.bf16 and policy.samples_own_softmax):
            logp, values = (read or policy.read)(drawn, budget)
            samples = replace(drawn, logp=logp, values=values)
    gaps = samples.logp - drawn.logp if other_engine else torch.zeros_like(samples.logp)
    importance = gaps.sum(1).exp().clamp(max=MAX_IMPORTANCE)
    return WeightedSamples(**vars(samples), importance=importance, gaps=gaps.abs().sum(1))


def check_engine(engine: str, kind: type[Policy], runs_elsewhere: bool = False) -> None:
    """Refuse an engine that cannot sample this kind of policy, or that is missing where it would run."""
    if engine != BUILTIN and _steers(kind):
        raise InputError(
            f"generation.engine: {engine} samples the language model alone, but this method steers each token "
            f"with heads of its own. Set generation.engine: {BUILTIN}."
        )
    if engine == "vllm" and not find_spec("vllm"):
        if not runs_elsewhere:
            raise InputError(
                "generation.engine is vllm, but vLLM is not installed. Install trimtab's `vllm` extra, "
                f"use the image's `vllm` target, or set generation.engine: {BUILTIN}."
            )
        log.warning("vLLM is not installed here, so this config can run only in an image that has it.")


def _engine_of(policy: Policy) -> str:
    """A steered policy, such as an earlier champion, is sampled by the built-in engine whatever the run uses."""
    return BUILTIN if _steers(type(policy)) else policy.generation.engine


def _steers(kind: type[Policy]) -> bool:
    return kind.next_token_scores is not Policy.next_token_scores
