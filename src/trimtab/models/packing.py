"""Read many sequences through a backbone, computing each shared prefix once and almost no padding.

A prefix and all its tails lie end to end in one row. Position ids restart after the prefix for each tail,
and a 4-D mask lets a token see its own prefix and its own tail, nothing else. Architectures that cannot take
such a mask get one right-padded sequence a row, with the same results.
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
ROW_TOKENS = (64, 128, 192, 256, 320, 400, 512, 768)  # the lengths to try
TREE_TOKENS = 256
PREFIX = 0


class Branch(NamedTuple):
    prefix: list[int]
    tail: list[int]
    wanted: int  # how many of the last tokens' states to return


def can_pack(backbone: PreTrainedModel) -> bool:
    config = backbone.config
    return (
        config.model_type in PACKABLE
        and config._attn_implementation in ("sdpa", "eager")
        and not getattr(config, "sliding_window", None)
    )


def final_states(backbone: PreTrainedModel, branches: Sequence[Branch]) -> Tensor:
    """The wanted final hidden states of each branch in turn: [sum of wanted, width]."""
    return (packed_states if can_pack(backbone) else unpacked_states)(backbone, branches)


def positions_of(mask: Tensor) -> Tensor:
    """A token's position is the count of real tokens before it."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def padded_states(backbone: PreTrainedModel, ids: Tensor, mask: Tensor) -> Tensor:
    """[rows, length, width]. Padding may lie anywhere."""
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
    trees: list[int] = field(default_factory=list)
    limbs: list[int] = field(default_factory=list)

    def add(self, ids: list[int], first_position: int, tree: int, limb: int) -> list[int]:
        """Append tokens, and return their columns."""
        start = len(self.ids)
        self.ids += ids
        self.positions += range(first_position, first_position + len(ids))
        self.trees += [tree] * len(ids)
        self.limbs += [limb] * len(ids)
        return list(range(start, len(self.ids)))


def packed_states(backbone: PreTrainedModel, branches: Sequence[Branch]) -> Tensor:
    trees = _trees(branches)
    homes = _layout([size for size, _ in trees], backbone.config.hidden_size)
    rows = [_Row() for _ in range(max(homes) + 1)]
    places: dict[int, list[tuple[int, int]]] = {}
    for tree, ((_, members), home) in enumerate(zip(trees, homes, strict=True)):
        prefix = branches[members[0]].prefix
        trunk = rows[home].add(prefix, 0, tree, PREFIX)
        for limb, member in enumerate(members, start=PREFIX + 1):
            columns = trunk + rows[home].add(branches[member].tail, len(prefix), tree, limb)
            places[member] = [(home, column) for column in columns[-branches[member].wanted :]]

    device = backbone.device
    ids, positions = (pad(column, device)[0] for column in ([row.ids for row in rows], [row.positions for row in rows]))
    owners, limbs = pad([row.trees for row in rows], device, value=-1)[0], pad([row.limbs for row in rows], device)[0]
    wanted = [row * ids.shape[1] + column for member in sorted(places) for row, column in places[member]]
    mask = _tree_mask(owners, limbs, backbone.dtype)
    states = backbone(input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False).last_hidden_state
    # Unlike plain indexing, index_select sums the gradients of a repeated place in a fixed order.
    return states.flatten(0, 1).index_select(0, torch.tensor(wanted, device=device))


def _layout(sizes: list[int], width: int) -> list[int]:
    """Each tree's row. Long rows hold little padding, and short ones make attention cheap."""

    def attempt(row_tokens: int) -> tuple[float, list[int]]:
        loads, homes = [0] * min(len(sizes), -(-sum(sizes) // row_tokens)), []
        for size in sizes:
            homes.append(loads.index(min(loads)))
            loads[homes[-1]] += size
        return len(loads) * max(loads) * (1 + max(loads) / (3 * width)), homes

    return min(map(attempt, ROW_TOKENS))[1]


def _trees(branches: Sequence[Branch]) -> list[tuple[int, list[int]]]:
    """The token count and the branches of each tree, largest first."""
    sharing = defaultdict(list)
    for member, branch in enumerate(branches):
        sharing[tuple(branch.prefix)].append(member)
    trees = []
    for prefix, members in sharing.items():
        # Many tails on a short prefix would make one long row. Repeating the prefix is cheaper.
        room, size = max(TREE_TOKENS, 4 * len(prefix)), len(prefix)
        tree: list[int] = []
        for member in members:
            if tree and size + len(branches[member].tail) > room:
                trees.append((size, tree))
                tree, size = [], len(prefix)
            tree.append(member)
            size += len(branches[member].tail)
        trees.append((size, tree))
    return sorted(trees, key=lambda tree: -tree[0])


def _tree_mask(trees: Tensor, limbs: Tensor, dtype: torch.dtype) -> Tensor:
    """Additive, [rows, 1, query, key]."""
    same_tree = trees[:, :, None] == trees[:, None, :]
    on_the_path = (limbs[:, :, None] == limbs[:, None, :]) | (limbs[:, None, :] == PREFIX)
    visible = (same_tree & on_the_path).tril()
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)[:, None]
