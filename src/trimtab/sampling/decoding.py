"""Extend a batch of sequences one token at a time."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from trimtab.data.batching import pad
from trimtab.models.packing import Branch, can_pack, final_states, positions_of


class Decoder(Protocol):
    states: Tensor  # [rows, width], at each row's last token

    def keep(self, rows: Tensor) -> None: ...

    def append(self, tokens: Tensor) -> None: ...


def start_decoding(backbone: PreTrainedModel, prompts: list[list[int]], new_tokens: int, static: bool) -> Decoder:
    """Read each distinct prompt once, then give every row its copy."""
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    unique = [list(prompt) for prompt in distinct]
    decoder: Decoder
    if _cache_argument(backbone):
        decoder = CachedDecoder(backbone, unique, new_tokens)
    else:
        decoder = RereadingDecoder(backbone, unique)
    decoder.keep(torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=backbone.device))
    if static and isinstance(decoder, CachedDecoder) and _can_capture(backbone):
        return StaticDecoder(decoder)
    return decoder


def _can_capture(backbone: PreTrainedModel) -> bool:
    """Two kinds of rotary embedding read the position on the host."""
    rope = getattr(backbone.config, "rope_parameters", None) or {}
    return can_pack(backbone) and rope.get("rope_type") not in ("dynamic", "longrope")


def _cache_argument(backbone: PreTrainedModel) -> str | None:
    """The name of the key-value cache's argument, if the model can use one under left padding."""
    arguments = inspect.signature(backbone.forward).parameters
    takes_padding = "position_ids" in arguments or backbone.config.model_type in ("bloom", "mpt")
    if not takes_padding:
        return None
    return next((name for name in ("cache", "past_key_values") if name in arguments), None)


class CachedDecoder:
    states: Tensor

    def __init__(self, backbone: PreTrainedModel, prompts: list[list[int]], new_tokens: int) -> None:
        self.backbone = backbone
        self.argument = str(_cache_argument(backbone))
        ids, self.mask = pad(prompts, backbone.device, left=True)
        self.cache: Any = None  # the model then makes the kind that it needs
        if can_pack(backbone):
            layers = range(backbone.config.num_hidden_layers)
            self.cache = Cache(layers=[_PreallocatedLayer(ids.shape[1] + new_tokens) for _ in layers])
        self._read(ids)

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.states, self.mask = self.states[rows], self.mask[rows]

    def append(self, tokens: Tensor) -> None:
        self.mask = torch.cat([self.mask, self.mask.new_ones(len(tokens), 1)], dim=1)
        self._read(tokens[:, None])

    def _read(self, ids: Tensor) -> None:
        output = self.backbone(
            input_ids=ids,
            attention_mask=self.mask.long(),
            position_ids=positions_of(self.mask)[:, -ids.shape[1] :],
            use_cache=True,
            **{self.argument: self.cache},
        )
        self.cache, self.states = output[self.argument], output.last_hidden_state[:, -1]


class StaticDecoder:
    """Goes on from a cached decoder. Each step runs the same kernels on the same memory, as a CUDA graph needs."""

    def __init__(self, start: CachedDecoder) -> None:
        self.backbone, self.argument, self.states = start.backbone, start.argument, start.states.clone()
        self.column = torch.tensor([start.mask.shape[1]], device=self.states.device)
        self.positions = start.mask.sum(1, keepdim=True)
        self.tokens = torch.zeros_like(self.positions)
        self.cache = Cache(layers=[_StaticLayer(layer.buffers, self.column) for layer in start.cache.layers])
        visible = F.pad(start.mask, (0, start.cache.layers[0].capacity - start.mask.shape[1]))
        self.mask = torch.where(visible, 0.0, -torch.inf)[:, None, None]
        self.replay: Callable[[], None] | None = None

    def keep(self, rows: Tensor) -> None:
        raise NotImplementedError("Its shapes are fixed")

    def append(self, tokens: Tensor) -> None:
        self.tokens.copy_(tokens[:, None])
        if self.replay:
            self.replay()
        else:
            self.replay = run_and_capture(self._step, tokens.device)

    def _step(self) -> None:
        self.mask.index_fill_(3, self.column, 0)
        output = self.backbone(
            input_ids=self.tokens,
            attention_mask=self.mask,
            position_ids=self.positions,
            use_cache=True,
            **{self.argument: self.cache},
        )
        self.states.copy_(output.last_hidden_state[:, -1])
        self.column += 1
        self.positions += 1


def run_and_capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Run it once, and return what runs it again."""
    if device.type != "cuda":
        step()
        return step
    # A graph needs a warm-up on a side stream. Capturing it runs nothing.
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


class RereadingDecoder:
    """For models without a key-value cache, such as state-space models: right, but slow."""

    states: Tensor
    sequences: list[list[int]]

    def __init__(self, backbone: PreTrainedModel, prompts: list[list[int]]) -> None:
        self.backbone = backbone
        self._read(prompts)

    def keep(self, rows: Tensor) -> None:
        self.states, self.sequences = self.states[rows], [self.sequences[row] for row in rows.tolist()]

    def append(self, tokens: Tensor) -> None:
        self._read([[*ids, token] for ids, token in zip(self.sequences, tokens.tolist(), strict=True)])

    def _read(self, sequences: list[list[int]]) -> None:
        self.sequences = sequences
        self.states = final_states(self.backbone, [Branch([], ids, 1) for ids in sequences])


class _PreallocatedLayer(DynamicLayer):
    """Writes into buffers of the final length, where its parent copies the whole cache at each token."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.length = 0
        self.buffers: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.buffers:  # in the values' dtype, since rotary embeddings widen the keys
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


class _StaticLayer(DynamicLayer):
    """Writes at a column that the device holds, and returns its whole buffers."""

    def __init__(self, buffers: list[Tensor], column: Tensor) -> None:
        super().__init__()
        self.buffers, self.column = buffers, column

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self.buffers
        all_keys.index_copy_(2, self.column, keys.to(values.dtype))
        all_values.index_copy_(2, self.column, values)
        return all_keys, all_values
