"""Sample for a user, and not for training: no prompt is cut, and a chat model may finish its answer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import compress

import torch
from torch import Tensor

from trimtab.config.core import Generation
from trimtab.data.batching import pad, pad_to_mask
from trimtab.data.content import Prompt
from trimtab.errors import InputError
from trimtab.models.policy import Policy, Trajectories
from trimtab.sampling.sampler import Samples, sample, sampling_as
from trimtab.sampling.stopping import StopStrings

FIRST_ROUND = 512  # tokens
LONGEST_ANSWER = 16_384  # tokens; a model that never ends must not hold a server for the whole of a long context


def limit_for(policy: Policy, prompt: Prompt, max_new_tokens: int | None) -> int:
    """Return the most tokens that the response may have. Refuse a prompt that leaves no room for it."""
    context, tuned = policy.codec.context, policy.generation.max_new_tokens
    room = context - len(prompt.ids)
    if max_new_tokens is None and policy.codec.is_chat(prompt.content):
        limit = max(1, min(room, max(LONGEST_ANSWER, tuned)))
    else:
        limit = max_new_tokens or tuned
    if limit > room:
        remedy = f"Shorten it, or lower max_new_tokens from {limit} to {room}." if room > 0 else "Shorten it."
        raise InputError(
            f"A prompt has {len(prompt.ids)} tokens, and the model reads only {context} with its response. {remedy}"
        )
    return limit


@contextmanager
def answering(
    policy: Policy,
    rng: torch.Generator,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    beta: float | None = None,
) -> Iterator[Callable[[Sequence[Prompt]], Samples]]:
    """Yield a function that answers prompts. A setting that is not given is as it was in tuning."""
    tuned = policy.generation
    temperature = tuned.temperature if temperature is None else temperature
    if (max_new_tokens is not None and max_new_tokens < 1) or not temperature >= 0:
        raise InputError("max_new_tokens must be at least 1, and temperature at least 0.")

    def answer(prompts: Sequence[Prompt]) -> Samples:
        limits = [limit_for(policy, prompt, max_new_tokens) for prompt in prompts]
        drafts = _in_rounds(policy, prompts, limits, replace(tuned, temperature=temperature), rng)
        return _as_samples(policy, prompts, drafts, max_new_tokens or tuned.max_new_tokens)

    with nullcontext() if beta is None else policy.steered(beta):
        yield answer


@dataclass
class _Draft:
    ids: list[int] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)
    finished: bool = False


def _in_rounds(
    policy: Policy, prompts: Sequence[Prompt], limits: list[int], settings: Generation, rng: torch.Generator
) -> list[_Draft]:
    """Each round doubles the drafts that are still open, so that memory follows the answers and not their limit."""
    drafts, rows, drawn = [_Draft() for _ in prompts], list(range(len(prompts))), 0
    while rows:
        tokens = min(max(FIRST_ROUND, drawn), min(limits[row] for row in rows) - drawn)
        stop_after = min(max(0, settings.stop_after - drawn), tokens - 1)
        with sampling_as(policy, replace(settings, max_new_tokens=tokens, stop_after=stop_after)):
            part = sample(policy, [replace(prompts[row], ids=prompts[row].ids + drafts[row].ids) for row in rows], rng)
        for row, ids, logp, finished in zip(rows, part.ids(), part.logp.tolist(), part.finished.tolist(), strict=True):
            drafts[row] = _Draft(drafts[row].ids + ids, drafts[row].logp + logp[: len(ids)], finished)
            if drawn > settings.stop_after:
                _stop_at_seam(StopStrings(policy), drafts[row], drawn)
        drawn += tokens
        is_open = (not (drafts[row].finished or drafts[row].ids[-1] in policy.end_tokens) for row in rows)
        rows = [row for row in compress(rows, is_open) if limits[row] > drawn]
    return drafts


def _stop_at_seam(stops: StopStrings, draft: _Draft, seam: int) -> None:
    """End a draft at a stop string that lies partly in each of two rounds, so that neither round saw it."""
    ends = range(seam + 1, min(seam + stops.window, len(draft.ids) + 1))
    if end := next((end for end in ends if stops.stop_at_last(draft.ids[:end])), None):
        draft.ids, draft.logp, draft.finished = draft.ids[:end], draft.logp[:end], True


def _as_samples(policy: Policy, prompts: Sequence[Prompt], drafts: list[_Draft], width: int) -> Samples:
    """The tokens are padded to at least `width`, since a scorer of length takes their width for the limit."""
    tokens, mask = (each[1:] for each in pad([[0] * width, *(draft.ids for draft in drafts)], policy.device))
    logp = pad_to_mask(torch.tensor([each for draft in drafts for each in draft.logp], device=policy.device), mask)
    finished = torch.tensor([draft.finished for draft in drafts])
    return Samples.of(policy, Trajectories(list(prompts), tokens, mask), finished, logp, torch.zeros_like(logp))


def best_of_n(
    draw: Callable[[Sequence[Prompt]], Samples], prompts: Sequence[Prompt], reward: Callable[[Samples], Tensor], n: int
) -> list[str]:
    """For each prompt, return the first of n samples that has the top reward."""
    samples = draw([prompt for prompt in prompts for _ in range(n)])
    best = reward(samples).view(-1, n).argmax(1).tolist()
    return [samples.texts[row * n + index] for row, index in enumerate(best)]
