"""Compute prompts' key-value caches. What they all start with, or what an earlier turn has computed, is done once."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from trimtab.data.batching import pad
from trimtab.data.content import shared_length
from trimtab.sampling.slots import SlotModel

PREFILLED_AHEAD = 16  # distinct prompts; a pass for each one alone would cost nearly as much as a step
SHORTEST_SHARED = 16  # tokens; fewer do not pay for a pass of their own

Caches = dict[tuple[int, ...], Tensor]  # one row's cache, by the tokens that it holds


class Prefilled(NamedTuple):
    cache: Tensor  # [keys and values, heads, prompt tokens, head width]
    state: Tensor  # [width], at the last token


def prefilled(model: SlotModel, prompts: list[list[int]], known: Caches) -> Iterator[Prefilled]:
    """Yield each prompt's cache as it is needed. Neighbours that are equal share one."""
    runs = [(prompt, len(list(repeats))) for prompt, repeats in groupby(prompts)]
    starts = [_longest_known(prompt, known) for prompt, _ in runs]
    common = model.new_cache(1, 0)[:, 0]
    if len(runs) > 1 and not all(starts):
        shared = prompts[0][: shared_length([prompt[:-1] for prompt, _ in runs])]
        if len(shared) >= SHORTEST_SHARED:
            [(common, _)] = _continued(model, [shared], [common])
    pasts = [known.get(start, common) for start in starts]
    known.clear()
    while runs:
        batch, own = runs[:PREFILLED_AHEAD], pasts[:PREFILLED_AHEAD]
        del runs[:PREFILLED_AHEAD], pasts[:PREFILLED_AHEAD]
        for each, (_, repeats) in zip(_continued(model, [prompt for prompt, _ in batch], own), batch, strict=True):
            yield from [each] * repeats


def _longest_known(prompt: list[int], known: Caches) -> tuple[int, ...]:
    lengths = sorted({len(ids) for ids in known if len(ids) < len(prompt)}, reverse=True)
    return next((start for length in lengths if (start := tuple(prompt[:length])) in known), ())


def _continued(model: SlotModel, prompts: list[list[int]], pasts: list[Tensor]) -> list[Prefilled]:
    lengths = [past.shape[2] for past in pasts]
    tails = [prompt[length:] for prompt, length in zip(prompts, lengths, strict=True)]
    ids, _ = pad(tails, model.policy.device)
    cache = model.new_cache(len(prompts), max(lengths) + ids.shape[1])
    for row, past in enumerate(pasts):
        cache[:, row, :, : lengths[row]] = past
    # Rows of one length share a mask, which for long prompts is large.
    states = model.extend(cache, ids.new_tensor(lengths if len(set(lengths)) > 1 else lengths[:1]), ids)
    return [
        Prefilled(cache[:, row, :, : len(prompt)], states[row, len(tails[row]) - 1])
        for row, prompt in enumerate(prompts)
    ]
