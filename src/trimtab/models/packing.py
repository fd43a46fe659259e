"""Sequence packing with shared prefixes: each prefix is computed once, and there is almost no padding.

A group is a prefix (such as a prompt) followed by its tails (the responses), and a row holds several groups. Each
tail's position ids continue from the prefix, and a 4-D attention mask lets a token see only its prefix and its own
tail. Architectures that do not accept such a mask get one right-padded sequence in each row, with the same results.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trimtab.data.batching import pad
from trimtab.distributed import ranks, sharding
from trimtab.distributed.sharding import blocks_of
from trimtab.models import attention, long_rope

# Tests show that each of these gives the same states packed as padded.
PACKABLE = ("gpt2", "gpt_neox", "llama", "mistral", "olmo2", "phi", "qwen2", "qwen3")
ROW_TOKENS = (64, 128, 192, 256, 320, 400, 512, 768)  # the row lengths to choose from
GROUP_TOKENS = 256

LEAST_SAVING = 2**25  # in skipped tokens times the width squared; below it, picking tokens out costs as much


class Branch(NamedTuple):
    prefix: list[int]
    tail: list[int]
    wanted: int  # the number of final tokens whose hidden states are returned


# Each layout returns the last layer's states at every branch's wanted tokens, concatenated: [sum of wanted, width].
Layout = Callable[[PreTrainedModel, Sequence[Branch]], Tensor]


def can_pack(backbone: PreTrainedModel) -> bool:
    config = backbone.config
    return (
        config.model_type in PACKABLE
        and config._attn_implementation in ("sdpa", "eager", attention.EITHER_MASK)
        and not getattr(config, "sliding_window", None)
        and not long_rope.boundary(backbone)
    )


def final_states(backbone: PreTrainedModel, branches: Sequence[Branch], layout: Layout | None = None) -> Tensor:
    """Return the states at each branch's wanted tokens, by default in the fastest layout that the family has."""
    layout = layout or (packed_states if can_pack(backbone) else unpacked_states)
    if boundary := long_rope.boundary(backbone):
        branches = [part for branch in branches for part in _split_at(boundary, branch)]
    return layout(backbone, branches)


def _split_at(boundary: int, branch: Branch) -> list[Branch]:
    """Give the wanted tokens before LongRoPE's boundary a sequence of their own, which ends there."""
    ids = branch.prefix + branch.tail
    beyond = len(ids) - boundary
    if not 0 < beyond < branch.wanted:
        return [branch]
    return [Branch([], ids[:boundary], branch.wanted - beyond), Branch([], ids, beyond)]


def activation_dtype(model: PreTrainedModel) -> torch.dtype:
    """Return the type that a model computes in without autocast. Weights that are stored in bf16 are upcast."""
    return torch.promote_types(model.dtype, torch.float32)


def positions_of(mask: Tensor) -> Tensor:
    """Return position ids that skip padding: each is the number of real tokens before it."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def unpacked_states(backbone: PreTrainedModel, branches: Sequence[Branch]) -> Tensor:
    """The layout with one right-padded sequence in each row."""
    sequences = [branch.prefix + branch.tail for branch in branches]
    # A real token pads, since an embedding of zeros gives Gemma 3n a gradient that is not finite.
    ids, mask = pad(sequences, backbone.device, value=sequences[0][0])
    wanted = torch.tensor([branch.wanted for branch in branches], device=ids.device)
    to_the_end = mask.flip(1).cumsum(1).flip(1)
    # No real token sees the padding after it. If that is left unmasked, transformers builds no dense mask.
    seen = torch.ones_like(mask) if ids.shape[1] > attention.DENSE_TOKENS else mask
    return _last_layer(backbone, ids, positions_of(mask), seen.long())[mask & (to_the_end <= wanted[:, None])]


def plain_states(backbone: PreTrainedModel, branches: Sequence[Branch]) -> Tensor:
    """The layout that assumes nothing: each sequence has a pass of its own, with no mask and no position ids."""
    # FSDP needs every rank in every pass, so a rank with fewer sequences makes passes that it then cuts off.
    is_sharded = any(map(sharding.is_sharded, backbone.parameters()))
    dummies = max(ranks.all_gather(len(branches))) - len(branches) if is_sharded else 0
    states = [
        backbone(input_ids=pad([prefix + tail], backbone.device)[0], use_cache=False).last_hidden_state[0, -wanted:]
        for prefix, tail, wanted in [*branches, *[Branch([], [1], 1)] * dummies]
    ]
    return torch.cat(states)[: sum(branch.wanted for branch in branches)]


def _last_layer(backbone: PreTrainedModel, ids: Tensor, positions: Tensor, mask: object) -> Tensor:
    return backbone(input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False).last_hidden_state


@dataclass
class _Row:
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    prefix_starts: list[int] = field(default_factory=list)
    prefix_stops: list[int] = field(default_factory=list)
    segment_starts: list[int] = field(default_factory=list)

    def add(self, ids: list[int], prefix: range = range(0)) -> range:
        """Append tokens that continue from the prefix in the given columns. Return their own columns."""
        start = len(self.ids)
        self.ids += ids
        self.positions += range(len(prefix), len(prefix) + len(ids))
        self.prefix_starts += [prefix.start] * len(ids)
        self.prefix_stops += [prefix.stop] * len(ids)
        self.segment_starts += [start] * len(ids)
        return range(start, len(self.ids))


def packed_states(backbone: PreTrainedModel, branches: Sequence[Branch]) -> Tensor:
    """The layout with shared prefixes. Under a block mask, a longer row costs no more, so all groups share one."""
    groups, device = _group_by_prefix(branches), backbone.device
    sizes = [size for size, _ in groups]
    by_blocks = max(sizes) > attention.DENSE_TOKENS and _can_use_block_masks(backbone)
    row_numbers = [0] * len(groups) if by_blocks else _assign_rows(sizes, backbone.config.hidden_size)
    rows = [_Row() for _ in range(max(row_numbers) + 1)]
    places: dict[int, list[tuple[int, int]]] = {}
    for (_, members), number in zip(groups, row_numbers, strict=True):
        prefix = rows[number].add(branches[members[0]].prefix)
        for member in members:
            columns = [*prefix, *rows[number].add(branches[member].tail, prefix)]
            places[member] = [(number, column) for column in columns[-branches[member].wanted :]]
    if by_blocks:
        rows[0].add([0] * (-sum(sizes) % attention.BLOCK))

    fields = zip(*(vars(row).values() for row in rows), strict=True)
    ids, positions, *bounds = (pad(values, device)[0] for values in fields)
    visibility = attention.Visibility(*bounds)
    if by_blocks or _prefers_products(backbone):
        attention.choose_kernel_by_mask(backbone)
    mask = visibility.block_mask() if by_blocks else visibility.dense_mask(activation_dtype(backbone))
    wanted = [row * ids.shape[1] + column for member in sorted(places) for row, column in places[member]]
    with last_mlp_only_at(wanted, ids.numel(), backbone):
        states = _last_layer(backbone, ids, positions, mask).flatten(0, 1)
    # Unlike plain indexing, index_select is deterministic in the backward pass when an index repeats.
    return states.index_select(0, torch.tensor(wanted, device=device))


def _can_use_block_masks(backbone: PreTrainedModel) -> bool:
    return attention.has_flex_kernel(backbone) and attention.flex_works(*_attention_inputs(backbone))


def _prefers_products(backbone: PreTrainedModel) -> bool:
    return backbone.config._attn_implementation == "sdpa" and attention.has_slow_kernel(*_attention_inputs(backbone))


def _attention_inputs(backbone: PreTrainedModel) -> tuple[torch.device, torch.dtype, int]:
    """Return their device, their type and the width of a head."""
    config, device = backbone.config, backbone.device
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    dtype = torch.bfloat16 if torch.is_autocast_enabled(device.type) else activation_dtype(backbone)
    return device, dtype, width


def _assign_rows(sizes: list[int], width: int) -> list[int]:
    """Assign each group to a packed row. Longer rows waste less on padding, but attention costs more."""

    def attempt(row_tokens: int) -> tuple[float, list[int]]:
        loads, row_numbers = [0] * min(len(sizes), -(-sum(sizes) // row_tokens)), []
        for size in sizes:
            row_numbers.append(loads.index(min(loads)))
            loads[row_numbers[-1]] += size
        return len(loads) * max(loads) * (1 + max(loads) / (3 * width)), row_numbers

    return min(map(attempt, ROW_TOKENS))[1]


def _group_by_prefix(branches: Sequence[Branch]) -> list[tuple[int, list[int]]]:
    """Group the branches by prefix. Return each group's token count and branch indices, largest first."""
    sharing = defaultdict(list)
    for member, branch in enumerate(branches):
        sharing[tuple(branch.prefix)].append(member)
    groups = []
    for prefix, members in sharing.items():
        # Many tails on a short prefix would make one very long row, so such a group is split.
        room, size = max(GROUP_TOKENS, 4 * len(prefix)), len(prefix)
        group: list[int] = []
        for member in members:
            if group and size + len(branches[member].tail) > room:
                groups.append((size, group))
                group, size = [], len(prefix)
            group.append(member)
            size += len(branches[member].tail)
        groups.append((size, group))
    return sorted(groups, key=lambda group: -group[0])


@contextmanager
def last_mlp_only_at(wanted: list[int], tokens: int, backbone: PreTrainedModel) -> Iterator[None]:
    """Within it, only the final states at `wanted` are right. These are indices into the batch's flattened tokens."""
    block, distinct = blocks_of(backbone)[-1], sorted(set(wanted))
    is_recomputed = "forward" in vars(block)  # gradient checkpointing would run it again when the hooks are gone
    if is_recomputed or (tokens - len(distinct)) * backbone.config.hidden_size**2 < LEAST_SAVING:
        yield
        return
    index, shapes = torch.tensor(distinct, device=backbone.device), []

    def pick(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        shapes.append(inputs[0].shape)
        return inputs[0].flatten(0, 1).index_select(0, index)

    def put_back(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output.new_zeros(tokens, output.shape[-1]).index_copy(0, index, output).view(shapes.pop())

    mlp = block.get_submodule("mlp")
    with mlp.register_forward_pre_hook(pick), mlp.register_forward_hook(put_back):
        yield
