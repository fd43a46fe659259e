"""Extend a left-padded batch one token at a time, through transformers. It suits every family."""

import inspect
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from trimtab.data.batching import pad
from trimtab.models import long_rope
from trimtab.models.agreement import disagreement, warn_of_fallback
from trimtab.models.packing import Branch, can_pack, positions_of
from trimtab.models.policy import Policy

CHECKED_STEPS = 2


class Decoder(Protocol):
    states: Tensor  # [rows, width], at each row's last token

    def keep(self, rows: Tensor) -> None: ...

    def append(self, tokens: Tensor) -> None: ...


def check_cache(policy: Policy, prompts: list[list[int]], new_tokens: int) -> None:
    """Find once whether cached decoding gives the states of a whole pass. Every rank must call this."""
    if policy.fast_paths.cache is not None:
        return
    prompts = [min(prompts, key=len), max(prompts, key=len)]
    rows, tokens = [1, 0, 1], [1] * min(CHECKED_STEPS, new_tokens - 1)
    whole = policy.final_states([Branch(prompts[row] + tokens, 1) for row in rows])

    def decode() -> Tensor:
        with policy.autocast():
            decoder = CachedDecoder(policy.backbone, prompts, new_tokens)
            decoder.keep(torch.tensor(rows, device=policy.device))
            for token in tokens:
                decoder.append(torch.full([len(rows)], token, device=policy.device))
        return decoder.states

    policy.fast_paths.cache = bool(cache_argument(policy.backbone))
    if policy.fast_paths.cache and (fault := policy.shared_fault(disagreement(decode, whole, policy.tolerance))):
        warn_of_fallback(f"Cached decoding for {type(policy.lm).__name__}", fault, "a whole pass for each token")
        policy.fast_paths.cache = False


def start_decoding(policy: Policy, prompts: list[list[int]], new_tokens: int) -> Decoder:
    """Prefill each distinct prompt once, then copy its key-value cache to every row that has that prompt."""
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    backbone, unique = policy.backbone, [list(prompt) for prompt in distinct]
    decoder: Decoder
    if policy.fast_paths.cache and not _padding_would_count(backbone, unique, new_tokens):
        decoder = CachedDecoder(backbone, unique, new_tokens)
    else:
        decoder = UncachedDecoder(policy, unique)
    decoder.keep(torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=backbone.device))
    return decoder


def _padding_would_count(backbone: PreTrainedModel, prompts: list[list[int]], new_tokens: int) -> bool:
    """Past `floor_scale` tokens, Llama 4 scales a query by its column, which left padding would move."""
    lengths = set(map(len, prompts))
    floor = getattr(backbone.config, "attn_temperature_tuning", False) and backbone.config.floor_scale
    return bool(floor) and len(lengths) > 1 and max(lengths) + new_tokens > floor


def cache_argument(backbone: PreTrainedModel) -> str | None:
    """Return the name of the model's cache argument, or None if it cannot use a cache with left padding."""
    arguments = inspect.signature(backbone.forward).parameters
    takes_padding = "position_ids" in arguments or backbone.config.model_type in ("bloom", "mpt")
    if not takes_padding:
        return None
    return next((name for name in ("cache", "past_key_values") if name in arguments), None)


class CachedDecoder:
    states: Tensor

    def __init__(self, backbone: PreTrainedModel, prompts: list[list[int]], new_tokens: int) -> None:
        self.backbone = backbone
        self.argument = str(cache_argument(backbone))
        self.boundary = long_rope.boundary(backbone)
        self.ids, self.mask = pad(prompts, backbone.device, left=True)
        self.cache: Any = None  # given None, the model creates its own kind of cache
        if can_pack(backbone):
            layers = range(backbone.config.num_hidden_layers)
            self.cache = Cache(layers=[_PreallocatedLayer(self.ids.shape[1] + new_tokens) for _ in layers])
        self._forward(self.ids)

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.states, self.ids, self.mask = self.states[rows], self.ids[rows], self.mask[rows]

    def append(self, tokens: Tensor) -> None:
        self.mask = torch.cat([self.mask, self.mask.new_ones(len(tokens), 1)], dim=1)
        self.ids = torch.cat([self.ids, tokens[:, None]], dim=1)
        if self.boundary and (self.mask.sum(1) == self.boundary + 1).any():
            self.cache = None  # a row has just switched its rotary frequencies, so its keys are stale
        self._forward(self.ids if self.cache is None else tokens[:, None])

    def _forward(self, ids: Tensor) -> None:
        output = self.backbone(
            input_ids=ids,
            attention_mask=self.mask.long(),
            position_ids=positions_of(self.mask)[:, -ids.shape[1] :],
            use_cache=True,
            **{self.argument: self.cache},
        )
        self.cache, self.states = output[self.argument], output.last_hidden_state[:, -1]


class UncachedDecoder:
    """Recomputes the whole sequence at each token, for models with no key-value cache (such as Mamba)."""

    states: Tensor
    sequences: list[list[int]]

    def __init__(self, policy: Policy, prompts: list[list[int]]) -> None:
        self.policy = policy
        self._forward(prompts)

    def keep(self, rows: Tensor) -> None:
        self.states, self.sequences = self.states[rows], [self.sequences[row] for row in rows.tolist()]

    def append(self, tokens: Tensor) -> None:
        self._forward([[*ids, token] for ids, token in zip(self.sequences, tokens.tolist(), strict=True)])

    def _forward(self, sequences: list[list[int]]) -> None:
        self.sequences = sequences
        self.states = self.policy.final_states([Branch(ids, 1) for ids in sequences])


class _PreallocatedLayer(DynamicLayer):
    """A cache layer that is allocated once at its final length. DynamicLayer copies itself at each token."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.length = 0
        self.buffers: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.buffers:  # use the values' dtype, since rotary embeddings upcast the keys
            self.buffers = [values.new_zeros(*new.shape[:2], self.capacity, new.shape[3]) for new in (keys, values)]
            self.is_initialized = True
        start, self.length = self.length, self.length + keys.shape[2]
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[:, :, start : self.length] = new
        return self.buffers[0][:, :, : self.length], self.buffers[1][:, :, : self.length]

    def get_seq_length(self) -> int:
        return self.length

    def reorder_cache(self, rows: Tensor) -> None:
        self.buffers = [buffer.index_select(0, rows) for buffer in self.buffers]
