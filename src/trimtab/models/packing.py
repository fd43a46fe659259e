"""Sequence packing with shared prefixes: each prefix is computed once, and there is almost no padding.

A group is a prefix (such as a prompt) followed by its tails (the responses), and a row holds several groups. Each
tail's position ids continue from the prefix, and a 4-D attention mask lets a token see only its prefix and its own
tail. Architectures that do not accept such a mask get one right-padded sequence in each row, with the same results.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trimtab.data.batching import pad

# Tests show that each of these gives the same states packed as padded.
PACKABLE = ("gpt2", "gpt_neox", "llama", "mistral", "olmo2", "phi", "qwen2", "qwen3")
ROW_TOKENS = (64, 128, 192, 256, 320, 400, 512, 768)  # the row lengths to choose from
GROUP_TOKENS = 256
PREFIX = 0  # the segment number of a prefix; its tails are numbered from 1


class Branch(NamedTuple):
    prefix: list[int]
    tail: list[int]
    wanted: int  # the number of final tokens whose hidden states are returned


def can_pack(backbone: PreTrainedModel) -> bool:
    config = backbone.config
    return (
        config.model_type in PACKABLE
        and config._attn_implementation in ("sdpa", "eager")
        and not getattr(config, "sliding_window", None)
    )


def final_states(backbone: PreTrainedModel, branches: Sequence[Branch]) -> Tensor:
    """Return the last layer's states at each branch's wanted tokens, concatenated: [sum of wanted, width]."""
    return (packed_states if can_pack(backbone) else unpacked_states)(backbone, branches)


def positions_of(mask: Tensor) -> Tensor:
    """Return position ids that skip padding: each is the number of real tokens before it."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def padded_states(backbone: PreTrainedModel, ids: Tensor, mask: Tensor) -> Tensor:
    """Return the last layer's states, [rows, length, width]. Padding may be anywhere in a row."""
    return backbone(
        input_ids=ids, attention_mask=mask.long(), position_ids=positions_of(mask), use_cache=False
    ).last_hidden_state


def unpacked_states(backbone: PreTrainedModel, branches: Sequence[Branch]) -> Tensor:
    ids, mask = pad([branch.prefix + branch.tail for branch in branches], backbone.device)
    wanted = torch.tensor([branch.wanted for branch in branches], device=ids.device)
    to_the_end = mask.flip(1).cumsum(1).flip(1)
    return padded_states(backbone, ids, mask)[mask & (to_the_end <= wanted[:, None])]


@dataclass
class _Row:
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    segments: list[int] = field(default_factory=list)

    def add(self, ids: list[int], first_position: int, group: int, segment: int) -> list[int]:
        """Append tokens, and return their columns."""
        start = len(self.ids)
        self.ids += ids
        self.positions += range(first_position, first_position + len(ids))
        self.groups += [group] * len(ids)
        self.segments += [segment] * len(ids)
        return list(range(start, len(self.ids)))


def packed_states(backbone: PreTrainedModel, branches: Sequence[Branch]) -> Tensor:
    groups = _group_by_prefix(branches)
    row_numbers = _assign_rows([size for size, _ in groups], backbone.config.hidden_size)
    rows = [_Row() for _ in range(max(row_numbers) + 1)]
    places: dict[int, list[tuple[int, int]]] = {}
    for group, ((_, members), number) in enumerate(zip(groups, row_numbers, strict=True)):
        prefix = branches[members[0]].prefix
        prefix_columns = rows[number].add(prefix, 0, group, PREFIX)
        for segment, member in enumerate(members, start=PREFIX + 1):
            columns = prefix_columns + rows[number].add(branches[member].tail, len(prefix), group, segment)
            places[member] = [(number, column) for column in columns[-branches[member].wanted :]]

    device = backbone.device
    ids, positions = (pad(column, device)[0] for column in ([row.ids for row in rows], [row.positions for row in rows]))
    group_ids, _ = pad([row.groups for row in rows], device, value=-1)
    segments, _ = pad([row.segments for row in rows], device)
    wanted = [row * ids.shape[1] + column for member in sorted(places) for row, column in places[member]]
    mask = _attention_mask(group_ids, segments, backbone.dtype)
    states = backbone(input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False).last_hidden_state
    # Unlike plain indexing, index_select is deterministic in the backward pass when an index repeats.
    return states.flatten(0, 1).index_select(0, torch.tensor(wanted, device=device))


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


def _attention_mask(groups: Tensor, segments: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the additive attention mask, [rows, 1, query, key]."""
    same_group = groups[:, :, None] == groups[:, None, :]
    own_tail_or_prefix = (segments[:, :, None] == segments[:, None, :]) | (segments[:, None, :] == PREFIX)
    visible = (same_group & own_tail_or_prefix).tril()
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)[:, None]
