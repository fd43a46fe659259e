"""Extend sequences whose keys and values lie in slots: each row starts at column 0, and has a length of its own.

A cache is one tensor, [each layer's keys and then its values, rows, heads, columns, head width].
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from trimtab.models.agreement import disagreement, warn_of_fallback
from trimtab.models.llama_blocks import LLAMA_LIKE
from trimtab.models.packing import Branch
from trimtab.models.policy import Policy
from trimtab.models.reordering import reordered_layers
from trimtab.sampling.decoding import cache_argument
from trimtab.sampling.lean import LeanBackbone

CHECKED_TEXT = "The sea is blue today."  # at control tokens, rounding alone can differ by more than the tolerance
CHECKED_TOKENS = 6


class SlotModel:
    """The policy's backbone for as long as its weights do not change."""

    def __init__(self, policy: Policy, lean: bool) -> None:
        self.policy, self.lean = policy, LeanBackbone(policy) if lean else None

    @contextmanager
    def running(self) -> Iterator[None]:
        policy = self.policy
        plain = not (self.lean or policy.sharded)
        with reordered_layers(policy.backbone, policy.bf16) if plain else nullcontext(), policy.autocast():
            yield

    def new_cache(self, rows: int, columns: int) -> Tensor:
        config = self.policy.backbone.config
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        shape = 2 * config.num_hidden_layers, rows, heads, columns, head_width
        return torch.zeros(shape, dtype=self.policy.product_dtype, device=self.policy.device)

    def extend(self, cache: Tensor, lengths: Tensor, ids: Tensor) -> Tensor:
        """Append [rows, tokens] to the cache, and return their states. `lengths` may be one for all rows."""
        columns = lengths[:, None] + torch.arange(ids.shape[1], device=ids.device)
        hidden = torch.arange(cache.shape[3], device=ids.device) > columns[:, None, :, None]
        mask = torch.zeros_like(hidden, dtype=cache.dtype).masked_fill_(hidden, -torch.inf)
        positions = columns.clamp(max=self.policy.backbone.config.max_position_embeddings - 1)  # padding may lie beyond
        return (self.lean or self._plain)(ids, columns, positions, mask, cache)

    def _plain(self, ids: Tensor, columns: Tensor, positions: Tensor, mask: Tensor, cache: Tensor) -> Tensor:
        backbone, buffers = self.policy.backbone, cache.unbind()
        layers = [_SlotLayer(keys, values, columns) for keys, values in zip(buffers[::2], buffers[1::2], strict=True)]
        return backbone(
            input_ids=ids,
            attention_mask=mask.expand(len(ids), -1, -1, -1),
            position_ids=positions,
            use_cache=True,
            **{str(cache_argument(backbone)): Cache(layers=layers)},
        ).last_hidden_state


def slot_model(policy: Policy) -> SlotModel:
    """Return the lean model if this family has one that gives transformers' states. Every rank must call this."""
    if policy.sharded or policy.backbone.config.model_type not in LLAMA_LIKE:
        return SlotModel(policy, lean=False)
    if policy.fast_paths.lean is None:
        ids = policy.codec.ids(CHECKED_TEXT)[:CHECKED_TOKENS]
        whole = policy.final_states([Branch(ids, len(ids))])
        if fault := policy.shared_fault(disagreement(lambda: _lean_states(policy, ids), whole, policy.tolerance)):
            warn_of_fallback(f"Lean decoding for {type(policy.lm).__name__}", fault, "transformers' own")
        policy.fast_paths.lean = not fault
    return SlotModel(policy, policy.fast_paths.lean)


def _lean_states(policy: Policy, tokens: list[int]) -> Tensor:
    model, ids = SlotModel(policy, lean=True), torch.tensor([tokens], device=policy.device)
    cache, last = model.new_cache(1, len(tokens)), len(tokens) - 1
    with model.running():
        prompt = model.extend(cache, ids.new_tensor([0]), ids[:, :last])
        return torch.cat([prompt, model.extend(cache, ids.new_tensor([last]), ids[:, last:])], 1)[0]


class _SlotLayer(DynamicLayer):
    """A cache layer for one pass, in which each row writes to columns of its own."""

    def __init__(self, keys: Tensor, values: Tensor, columns: Tensor) -> None:
        super().__init__()
        self.buffers, self.columns = (keys, values), columns

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer.scatter_(2, self.columns[:, None, :, None].expand_as(new), new.to(buffer.dtype))
        return self.buffers
