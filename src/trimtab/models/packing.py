"""Sequence packing as a prefix tree: what sequences start with is computed once, and there is almost no padding.

Sequences are sorted, and each adds to a row only the tokens after those that it shares with the one before. Attention
lets a token see only its own sequence. Architectures that cannot be told so get one right-padded sequence in each row,
with the same results.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trimtab.data.batching import pad
from trimtab.data.content import shared_length
from trimtab.distributed import ranks, sharding
from trimtab.distributed.sharding import blocks_of
from trimtab.models import attention, long_rope

# Tests show that each of these gives the same states packed as padded.
PACKABLE = ("gpt2", "gpt_neox", "llama", "mistral", "olmo2", "phi", "qwen2", "qwen3")
ROW_TOKENS = (64, 128, 192, 256, 320, 400, 512, 768)  # the row lengths to choose from
GROUP_TOKENS = 256

LEAST_SAVING = 2**25  # in skipped tokens times the width squared; below it, picking tokens out costs as much


class Branch(NamedTuple):
    ids: list[int]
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
    beyond = len(branch.ids) - boundary
    if not 0 < beyond < branch.wanted:
        return [branch]
    return [Branch(branch.ids[:boundary], branch.wanted - beyond), Branch(branch.ids, beyond)]


def activation_dtype(model: PreTrainedModel) -> torch.dtype:
    """Return the type that a model computes in without autocast. Weights that are stored in bf16 are upcast."""
    return torch.promote_types(model.dtype, torch.float32)


def positions_of(mask: Tensor) -> Tensor:
    """Return position ids that skip padding: each is the number of real tokens before it."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def unpacked_states(backbone: PreTrainedModel, branches: Sequence[Branch]) -> Tensor:
    """The layout with one right-padded sequence in each row."""
    sequences = [branch.ids for branch in branches]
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
        backbone(input_ids=pad([ids], backbone.device)[0], use_cache=False).last_hidden_state[0, -wanted:]
        for ids, wanted in [*branches, *[Branch([1], 1)] * dummies]
    ]
    return torch.cat(states)[: sum(branch.wanted for branch in branches)]


def _last_layer(backbone: PreTrainedModel, ids: Tensor, positions: Tensor, mask: object, **options: object) -> Tensor:
    output = backbone(input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False, **options)
    return output.last_hidden_state


@dataclass
class _Row:
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # see `attention.Visibility`
    forks: list[attention.Fork] = field(default_factory=list)
    last: list[int] = field(default_factory=list)  # the columns of the latest sequence

    def add(self, ids: list[int], shared: int) -> list[int]:
        """Append a sequence whose first `shared` tokens are those of the latest. Return the columns of all of it."""
        start = len(self.ids)
        self.ids += ids[shared:]
        self.positions += range(shared, len(ids))
        self.ends += [len(self.ids)] * (len(ids) - shared)
        for column in self.last[:shared]:
            self.ends[column] = len(self.ids)
        if shared < len(ids):
            self.forks.append(attention.Fork(shared, len(ids) - shared))
        self.last = [*self.last[:shared], *range(start, len(self.ids))]
        return self.last


@dataclass
class _Group:
    """Sequences that lie together in a row."""

    tokens: int = 0
    members: list[tuple[int, int]] = field(default_factory=list)  # each one's index, and the tokens that it shares


def packed_states(backbone: PreTrainedModel, branches: Sequence[Branch]) -> Tensor:
    """The layout with shared prefixes. A longer row costs more only under a dense mask, so otherwise there is one."""
    device, dtype, options = backbone.device, activation_dtype(backbone), {}
    mask: object
    if _attends_by_forks(backbone, branches):
        rows, places = _laid_out(branches, _groups(branches, math.inf))
        attention.choose_kernel_by_mask(backbone)
        # transformers builds no mask if it is given one.
        mask, options = torch.zeros(1, 1, 1, 1, dtype=dtype), {"forks": rows[0].forks}
    elif (groups := _groups(branches, GROUP_TOKENS))[0].tokens > attention.DENSE_TOKENS and _has_block_masks(backbone):
        rows, places = _laid_out(branches, groups)
        rows[0].add([0] * (-len(rows[0].ids) % attention.BLOCK), 0)
        attention.choose_kernel_by_mask(backbone)
        mask = _visibility(rows, device).block_mask()
    else:
        row_numbers = _assign_rows([group.tokens for group in groups], backbone.config.hidden_size)
        rows, places = _laid_out(branches, groups, row_numbers)
        mask = _visibility(rows, device).dense_mask(dtype)

    ids, positions = pad([row.ids for row in rows], device)[0], pad([row.positions for row in rows], device)[0]
    wanted = [row * ids.shape[1] + column for row, column in places]
    with last_mlp_only_at(wanted, ids.numel(), backbone):
        states = _last_layer(backbone, ids, positions, mask, **options)
    # Unlike plain indexing, index_select is deterministic in the backward pass when an index repeats.
    return states.flatten(0, 1).index_select(0, torch.tensor(wanted, device=device))


def _laid_out(
    branches: Sequence[Branch], groups: list[_Group], row_numbers: list[int] | None = None
) -> tuple[list[_Row], list[tuple[int, int]]]:
    """Return the rows, by default one, and the row and column of each wanted token."""
    row_numbers = row_numbers or [0] * len(groups)
    rows, places = [_Row() for _ in range(max(row_numbers) + 1)], {}
    for group, number in zip(groups, row_numbers, strict=True):
        for member, shared in group.members:
            columns = rows[number].add(branches[member].ids, shared)
            places[member] = [(number, column) for column in columns[-branches[member].wanted :]]
    return rows, [place for member in sorted(places) for place in places[member]]


def _visibility(rows: list[_Row], device: torch.device) -> attention.Visibility:
    return attention.Visibility(pad([row.ends for row in rows], device)[0])


def _attends_by_forks(backbone: PreTrainedModel, branches: Sequence[Branch]) -> bool:
    """A call for each sequence pays only on a CPU, and only if it has enough work."""
    device, _, head_width = _attention_inputs(backbone)
    has_work = head_width >= attention.WIDE_HEAD and any(len(ids) > attention.SHORT_TOKENS for ids, _ in branches)
    return device.type == "cpu" and has_work and backbone.config._attn_implementation != "eager"


def _has_block_masks(backbone: PreTrainedModel) -> bool:
    return attention.has_flex_kernel(backbone) and attention.flex_works(*_attention_inputs(backbone))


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


def _groups(branches: Sequence[Branch], room: float) -> list[_Group]:
    """Return the largest first. A group outgrows its `room` in tokens only for a sequence that shares much."""
    groups: list[_Group] = []
    latest: list[int] = []
    for member in sorted(range(len(branches)), key=lambda member: branches[member].ids):
        ids = branches[member].ids
        shared = shared_length([latest, ids])
        if not shared or groups[-1].tokens + len(ids) - shared > max(room, 4 * shared):
            groups.append(_Group())
            shared = 0
        groups[-1].members.append((member, shared))
        groups[-1].tokens += len(ids) - shared
        latest = ids
    return sorted(groups, key=lambda group: -group.tokens)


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
