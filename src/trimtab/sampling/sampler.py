"""The interface of a sampler, and the functions that the rest of the code samples through."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, Literal, Protocol, get_args

import torch
from torch import Tensor

from trimtab.config.core import Generation
from trimtab.config.registry import SAMPLERS
from trimtab.data.content import Prompt
from trimtab.data.episodes import Episode
from trimtab.data.truncation import fit_prompts
from trimtab.distributed.sharding import gathered_weights
from trimtab.errors import InputError, TrimtabError
from trimtab.models.policy import Policy, Trajectories
from trimtab.sampling.stopping import StopStrings

log = logging.getLogger(__name__)

BUILTIN = "builtin"

# A response has finished if it met a stop string or, where the config has none, an end token.
# The last three end only conversations. An environment may call one done, which is a way to finish too.
Ending = Literal["finished", "no stop string", "cut off", "done", "turn limit", "out of room"]
AT_LENGTH_LIMIT = ("cut off", "out of room")


@dataclass(frozen=True)
class Samples(Trajectories):
    texts: list[str]
    endings: list[Ending]
    logp: Tensor  # [rows, longest], under the distribution that the tokens were sampled from
    values: Tensor  # [rows, longest]
    episodes: list[Episode | None] = field(default_factory=list, kw_only=True)  # all None without an environment

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "episodes", self.episodes or [None] * len(self.texts))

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
        return torch.tensor([each in ("finished", "done") for each in self.endings], device=self.tokens.device)

    def counts(self) -> dict[str, Tensor]:
        """Return each conversation's turns, calls and errors, and whether it ended in each way: [rows]."""
        if not any(self.episodes):
            return {}
        ways = [way for way in get_args(Ending) if way != "no stop string"]
        rows = [
            episode.counts() | {f"ended/{way.replace(' ', '_')}": ending == way for way in ways}
            for episode, ending in zip(filter(None, self.episodes), self.endings, strict=True)
        ]
        return {name: torch.tensor([row[name] for row in rows], dtype=torch.float64) for name in rows[0]}


@dataclass
class Dialogue:
    """What lasts from one turn to the next. A sampler may use it to save time, and may as well ignore it."""

    on_end: Callable[[int, list[int]], None] = lambda row, ids: None  # to call as soon as a response is whole
    caches: dict[tuple[int, ...], Tensor] = field(default_factory=dict)  # keys and values, by their tokens
    weights: Any = None  # in the form that the sampler computes with


class Sampler(Protocol):
    def load(self, policy: Policy) -> None:
        """Take the policy's current weights."""

    def sample(self, prompts: Sequence[Prompt], settings: Generation, rng: torch.Generator) -> Samples:
        """Return one response for each prompt, drawn from the plain softmax, with its log-probabilities."""


def sample(
    policy: Policy, prompts: Sequence[Prompt], rng: torch.Generator, dialogue: Dialogue | None = None
) -> Samples:
    """Sample with the engine and the settings in `policy.generation`. Long prompts lose their start."""
    room = policy.codec.room_for_prompt(policy.generation.max_new_tokens)
    prompts = fit_prompts(policy.codec, prompts, room, "Sampling")
    sampler = resolve_name(SAMPLERS[engine_of(policy)])()
    sampler.dialogue = dialogue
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
    are_answers = are_turns or any(samples.episodes) or generation.stop or any(each.columns for each in samples.prompts)
    if are_answers and (share := samples.endings.count("cut off") / len(samples.endings)) > 0.5:
        log.warning(
            "%.0f %% of %d responses were cut off at generation.max_new_tokens (%d), so they are scored unfinished. "
            "Raise it. One of them: %r",
            100 * share,
            len(samples.endings),
            generation.max_new_tokens,
            samples.texts[samples.endings.index("cut off")][-200:],
        )
