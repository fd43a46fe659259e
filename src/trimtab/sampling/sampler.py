"""The interface of a sampler, and the functions that the rest of the code samples through."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Literal, Protocol

import torch
from torch import Tensor

from trimtab.config.core import Generation
from trimtab.config.registry import SAMPLERS
from trimtab.data.content import Prompt
from trimtab.data.truncation import fit_prompts
from trimtab.distributed.sharding import gathered_weights
from trimtab.errors import InputError, TrimtabError
from trimtab.models.policy import Policy, Trajectories
from trimtab.sampling.stopping import StopStrings

log = logging.getLogger(__name__)

BUILTIN = "builtin"

# A response has finished if it met a stop string or, where the config has none, an end token.
Ending = Literal["finished", "no stop string", "cut off"]


@dataclass(frozen=True)
class Samples(Trajectories):
    texts: list[str]
    endings: list[Ending]
    logp: Tensor  # [rows, longest], under the distribution that the tokens were sampled from
    values: Tensor  # [rows, longest]

    @staticmethod
    def of(policy: Policy, drawn: Trajectories, finished: Tensor, logp: Tensor, values: Tensor) -> "Samples":
        """Decode what a sampler drew."""
        if logp.isnan().any():
            raise TrimtabError("The model's probabilities are not finite. Lower learning_rate.")
        ids, flags = drawn.ids(), finished.tolist()
        endings: list[Ending] = [
            "finished" if is_finished else "no stop string" if row[-1] in policy.end_tokens else "cut off"
            for row, is_finished in zip(ids, flags, strict=True)
        ]
        texts = list(map(StopStrings(policy).text, drawn.prompts, ids, flags))
        return Samples(**vars(drawn), texts=texts, endings=endings, logp=logp, values=values)

    @property
    def finished(self) -> Tensor:
        return torch.tensor([ending == "finished" for ending in self.endings], device=self.tokens.device)


class Sampler(Protocol):
    def load(self, policy: Policy) -> None:
        """Take the policy's current weights."""

    def sample(self, prompts: Sequence[Prompt], settings: Generation, rng: torch.Generator) -> Samples:
        """Return one response for each prompt, drawn from the plain softmax, with its log-probabilities."""


def sample(policy: Policy, prompts: Sequence[Prompt], rng: torch.Generator) -> Samples:
    """Sample with the engine and the settings in `policy.generation`. Long prompts lose their start."""
    room = policy.codec.room_for_prompt(policy.generation.max_new_tokens)
    prompts = fit_prompts(policy.codec, prompts, room, "Sampling")
    sampler: Sampler = resolve_name(SAMPLERS[engine_of(policy)])()
    with gathered_weights(policy):
        sampler.load(policy)
        return sampler.sample(prompts, policy.generation, rng)


@contextmanager
def sampling_as(policy: Policy, generation: Generation) -> Iterator[None]:
    """Sample with other lengths, another temperature or another engine. The stop strings stay the policy's."""
    own, policy.generation = policy.generation, generation
    try:
        yield
    finally:
        policy.generation = own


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


def engine_of(policy: Policy) -> str:
    """A steered policy, such as an earlier champion, is sampled by the built-in engine whatever the run uses."""
    return BUILTIN if _steers(type(policy)) else policy.generation.engine


def _steers(kind: type[Policy]) -> bool:
    return kind.next_token_scores is not Policy.next_token_scores


def warn_if_cut_off(samples: Samples, generation: Generation, as_chat: bool = False) -> None:
    """Warn if most answers run into the limit. A model that merely continues a text is expected to reach it."""
    are_turns = as_chat or any(not isinstance(each.content, str) for each in samples.prompts)
    are_answers = are_turns or generation.stop or any(each.columns for each in samples.prompts)
    if are_answers and (share := samples.endings.count("cut off") / len(samples.endings)) > 0.5:
        log.warning(
            "%.0f %% of %d responses were cut off at generation.max_new_tokens (%d), so they are scored unfinished. "
            "Raise it. One of them: %r",
            100 * share,
            len(samples.endings),
            generation.max_new_tokens,
            samples.texts[samples.endings.index("cut off")][-200:],
        )
