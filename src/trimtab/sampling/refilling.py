"""Decoding in which a row that has ended hands its place in the batch to a waiting prompt (continuous batching)."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from trimtab.models.policy import Policy
from trimtab.sampling.decoding import CachedDecoder, cache_argument, has_dynamic_rope

PREFILLED_AHEAD = 16  # distinct prompts; a pass for each one alone would cost nearly as much as a step


def can_refill(policy: Policy) -> bool:
    """Rows of different lengths need a 4-D mask, and rotary embeddings that do not depend on the longest."""
    return bool(policy.fast_paths.cache) and policy.packs and not has_dynamic_rope(policy.backbone)


class Prefilled(NamedTuple):
    cache: list[Tensor]  # each layer's keys and then its values, each [heads, prompt tokens, head width]
    state: Tensor  # [width], at the last token


class RefillingDecoder:
    """Decodes many prompts in a fixed number of slots. Each slot's cache starts at column 0, and has its own length."""

    def __init__(self, backbone: PreTrainedModel, prompts: list[list[int]], new_tokens: int, slots: int) -> None:
        self.backbone, self.waiting = backbone, enumerate(_prefilled(backbone, prompts))
        self.argument = str(cache_argument(backbone))
        first = list(islice(self.waiting, slots))
        example, capacity = first[0][1], max(map(len, prompts)) + new_tokens
        self.buffers = [each.new_zeros(len(first), len(each), capacity, each.shape[2]) for each in example.cache]
        self.states = example.state.new_zeros(len(first), len(example.state))  # at each slot's last token
        self.rows, self.lengths = [0] * len(first), [0] * len(first)  # each slot's prompt, and its tokens so far
        for slot, (row, prefilled) in enumerate(first):
            self._fill(slot, row, prefilled)

    def advance(self, tokens: Tensor, ended: list[bool]) -> None:
        """Append a token to each slot. Then give the slots that ended to waiting prompts, or else close them."""
        if not all(ended):
            self._append(tokens)
        for slot in reversed([slot for slot, has_ended in enumerate(ended) if has_ended]):
            if waiting := next(self.waiting, None):
                self._fill(slot, *waiting)
            else:
                self._close(slot)

    def _append(self, tokens: Tensor) -> None:
        columns, width = torch.tensor(self.lengths, device=tokens.device), max(self.lengths) + 1
        visible = torch.arange(width, device=tokens.device) <= columns[:, None]
        in_use = [buffer[: len(tokens), :, :width] for buffer in self.buffers]
        layers = [_SlotLayer(keys, values, columns) for keys, values in zip(in_use[::2], in_use[1::2], strict=True)]
        self.states = self.backbone(
            input_ids=tokens[:, None],
            attention_mask=torch.where(visible, 0.0, -torch.inf)[:, None, None],
            position_ids=columns[:, None],
            use_cache=True,
            **{self.argument: Cache(layers=layers)},
        ).last_hidden_state[:, -1]
        self.lengths = [length + 1 for length in self.lengths]

    def _fill(self, slot: int, row: int, prefilled: Prefilled) -> None:
        length = prefilled.cache[0].shape[1]
        for buffer, cached in zip(self.buffers, prefilled.cache, strict=True):
            buffer[slot, :, :length] = cached
        self.states[slot], self.rows[slot], self.lengths[slot] = prefilled.state, row, length

    def _close(self, slot: int) -> None:
        """Move the last slot into this one, so that those in use stay together and no other is copied."""
        last = len(self.rows) - 1
        if slot < last:
            cache = [buffer[last, :, : self.lengths[last]] for buffer in self.buffers]
            self._fill(slot, self.rows[last], Prefilled(cache, self.states[last]))
        self.states, self.rows, self.lengths = self.states[:last], self.rows[:last], self.lengths[:last]


def _prefilled(backbone: PreTrainedModel, prompts: list[list[int]]) -> Iterator[Prefilled]:
    """Yield each prompt's cache as it is needed. Neighbours that are equal share one."""
    runs = [(prompt, len(list(repeats))) for prompt, repeats in groupby(prompts)]
    for start in range(0, len(runs), PREFILLED_AHEAD):
        batch = runs[start : start + PREFILLED_AHEAD]
        decoder = CachedDecoder(backbone, [prompt for prompt, _ in batch], new_tokens=0)
        buffers = [buffer for layer in decoder.cache.layers for buffer in layer.buffers]
        for row, (prompt, repeats) in enumerate(batch):
            yield from [Prefilled([each[row, :, -len(prompt) :] for each in buffers], decoder.states[row])] * repeats


class _SlotLayer(DynamicLayer):
    """A cache layer for one step, in which each row writes to a column of its own."""

    def __init__(self, keys: Tensor, values: Tensor, columns: Tensor) -> None:
        super().__init__()
        self.buffers, self.columns = (keys, values), columns

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer.scatter_(2, self.columns.view(-1, 1, 1, 1).expand_as(new), new.to(buffer.dtype))
        return self.buffers
