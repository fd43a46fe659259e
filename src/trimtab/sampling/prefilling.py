"""Compute prompts' key-value caches. What they all start with, or what an earlier turn has computed, is done once."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from trimtab.data.batching import pad
from trimtab.data.content import shared_length
from trimtab.sampling.decoding import CachedDecoder, cache_argument

PREFILLED_AHEAD = 16  # distinct prompts; a pass for each one alone would cost nearly as much as a step
SHORTEST_SHARED = 16  # tokens; fewer do not pay for a pass of their own

Caches = dict[tuple[int, ...], list[Tensor]]  # by the tokens that they hold


class Prefilled(NamedTuple):
    cache: list[Tensor]  # each layer's keys and then its values, each [heads, prompt tokens, head width]
    state: Tensor  # [width], at the last token


def prefilled(backbone: PreTrainedModel, prompts: list[list[int]], known: Caches) -> Iterator[Prefilled]:
    """Yield each prompt's cache as it is needed. Neighbours that are equal share one."""
    runs = [(prompt, len(list(repeats))) for prompt, repeats in groupby(prompts)]
    pasts = [_longest_known(prompt, known) for prompt, _ in runs]
    if len(runs) > 1 and None in pasts:
        shared = prompts[0][: shared_length([prompt[:-1] for prompt, _ in runs])]
        if len(shared) >= SHORTEST_SHARED:
            [start] = _from_scratch(backbone, [shared])
            pasts = [past or start.cache for past in pasts]
    known.clear()
    while runs:
        batch, own = runs[:PREFILLED_AHEAD], pasts[:PREFILLED_AHEAD]
        del runs[:PREFILLED_AHEAD], pasts[:PREFILLED_AHEAD]
        distinct = [prompt for prompt, _ in batch]
        filled = _continued(backbone, distinct, own) if any(own) else _from_scratch(backbone, distinct)
        for each, (_, repeats) in zip(filled, batch, strict=True):
            yield from [each] * repeats


def extended(backbone: PreTrainedModel, buffers: list[Tensor], lengths: list[int], ids: Tensor) -> Tensor:
    """Append [rows, tokens] to caches of these lengths, which start at column 0. Return the new tokens' states."""
    columns = torch.tensor(lengths, device=ids.device)[:, None] + torch.arange(ids.shape[1], device=ids.device)
    width = max(lengths) + ids.shape[1]
    visible = torch.arange(width, device=ids.device) <= columns[:, :, None]
    in_use = [buffer[: len(ids), :, :width] for buffer in buffers]
    layers = [_SlotLayer(keys, values, columns) for keys, values in zip(in_use[::2], in_use[1::2], strict=True)]
    return backbone(
        input_ids=ids,
        attention_mask=torch.where(visible, 0.0, -torch.inf)[:, None],
        position_ids=columns.clamp(max=backbone.config.max_position_embeddings - 1),  # padding may lie beyond
        use_cache=True,
        **{str(cache_argument(backbone)): Cache(layers=layers)},
    ).last_hidden_state


def _longest_known(prompt: list[int], known: Caches) -> list[Tensor] | None:
    lengths = sorted({len(ids) for ids in known if len(ids) < len(prompt)}, reverse=True)
    return next(filter(None, (known.get(tuple(prompt[:length])) for length in lengths)), None)


def _from_scratch(backbone: PreTrainedModel, prompts: list[list[int]]) -> list[Prefilled]:
    decoder = CachedDecoder(backbone, prompts, new_tokens=0)
    buffers = [buffer for layer in decoder.cache.layers for buffer in layer.buffers]
    return [
        Prefilled([each[row, :, -len(prompt) :] for each in buffers], decoder.states[row])
        for row, prompt in enumerate(prompts)
    ]


def _continued(
    backbone: PreTrainedModel, prompts: list[list[int]], pasts: Sequence[list[Tensor] | None]
) -> list[Prefilled]:
    lengths = [past[0].shape[1] if past else 0 for past in pasts]
    tails = [prompt[length:] for prompt, length in zip(prompts, lengths, strict=True)]
    ids, _ = pad(tails, backbone.device)
    example, width = next(filter(None, pasts)), max(lengths) + ids.shape[1]
    buffers = [each.new_zeros(len(prompts), len(each), width, each.shape[2]) for each in example]
    for row, past in enumerate(pasts):
        for buffer, cached in zip(buffers, past or (), strict=False):
            buffer[row, :, : lengths[row]] = cached
    states = extended(backbone, buffers, lengths, ids)
    return [
        Prefilled([each[row, :, : len(prompt)] for each in buffers], states[row, len(tails[row]) - 1])
        for row, prompt in enumerate(prompts)
    ]


class _SlotLayer(DynamicLayer):
    """A cache layer for one pass, in which each row writes to columns of its own."""

    def __init__(self, keys: Tensor, values: Tensor, columns: Tensor) -> None:
        super().__init__()
        self.buffers, self.columns = (keys, values), columns

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer.scatter_(2, self.columns[:, None, :, None].expand_as(new), new.to(buffer.dtype))
        return self.buffers
