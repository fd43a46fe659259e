"""Split work into batches that fit a budget of tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise, takewhile
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trimtab.data.content import shared_length

T = TypeVar("T")

INFERENCE_TOKENS = 4096  # tokens in one pass without gradients


class Padded(NamedTuple):
    """The size of a row whose sequences are each padded to the longest in their micro-batch."""

    sequences: int
    longest: int


class Packed(NamedTuple):
    """The size of a row that is packed without padding."""

    tokens: int
    shared: int  # how many of them the row before it starts with too

    @property
    def added(self) -> int:
        """Its cost after that row. Its own tokens count twice, since packing may repeat a prefix for each few rows."""
        return min(self.tokens, 2 * (self.tokens - self.shared))


Size = int | Packed | Padded  # a plain number is a cost that depends on no other row
Sizes = Sequence[Size]


@dataclass(frozen=True)
class Batch:
    """A record whose fields (lists, tensors, or dictionaries of those) all have one entry a row."""

    def lengths(self) -> list[int]:
        """The tokens that the model reads for each row."""
        raise NotImplementedError

    def openings(self) -> list[list[int]]:
        """The first tokens of each row, which its neighbours may share."""
        raise NotImplementedError

    def packed_sizes(self) -> list[Packed]:
        shared = map(shared_length, pairwise([[], *self.openings()]))
        return list(map(Packed, self.lengths(), shared))

    def padded_sizes(self) -> list[Padded]:
        """Return each row's size for a model that cannot pack."""
        return [Padded(1, length) for length in self.lengths()]

    def take(self, rows: Sequence[int]) -> Self:
        def taken(column: Any) -> Any:
            if isinstance(column, dict):
                return {name: taken(each) for name, each in column.items()}
            return column[list(rows)] if isinstance(column, Tensor) else [column[row] for row in rows]

        return replace(self, **taken(vars(self)))

    def joined(self, other: Self) -> Self:
        """Return the rows of both. Tensors are padded with zeros, and a dictionary keeps the keys that both have."""

        def join(ours: Any, theirs: Any) -> Any:
            if isinstance(ours, dict):
                return {name: join(each, theirs[name]) for name, each in ours.items() if name in theirs}
            if not isinstance(ours, Tensor):
                return ours + theirs
            return torch.cat([ours, theirs]) if ours.dim() == 1 else pad_sequence([*ours, *theirs], batch_first=True)

        return replace(self, **join(vars(self), vars(other)))


def split_by_budget(sizes: Sizes, budget: int) -> Iterator[range]:
    """Yield runs of consecutive rows that fit the budget, with their padding. A row that is larger goes alone."""
    start = 0
    while start < len(sizes):
        totals = _running_tokens(sizes[row] for row in range(start, len(sizes)))
        stop = start + max(1, sum(1 for _ in takewhile(lambda total: total <= budget, totals)))
        yield range(start, stop)
        start = stop


def _running_tokens(sizes: Iterable[Size]) -> Iterator[int]:
    """Yield the tokens of a pass over the first row, over the first two, and so on."""
    tokens = sequences = longest = 0
    for size in sizes:
        if isinstance(size, int):
            tokens += size
        elif isinstance(size, Packed):
            tokens += size.added if tokens else size.tokens
        else:
            sequences, longest = sequences + size.sequences, max(longest, size.longest)
            tokens = sequences * longest
        yield tokens


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def by_length(compute: Callable[[list[list[int]]], Tensor], sequences: list[list[int]]) -> Tensor:
    """Apply `compute` to batches of similar length, so that little is padding. Keeps the order."""
    order = sorted(range(len(sequences)), key=lambda row: len(sequences[row]))
    batches: list[list[list[int]]] = []
    for sequence in (sequences[row] for row in order):
        if not batches or (len(batches[-1]) + 1) * len(sequence) > INFERENCE_TOKENS // 4:
            batches.append([])
        batches[-1].append(sequence)
    return torch.cat([compute(batch).cpu() for batch in batches])[torch.tensor(order).argsort()]


def pad(
    rows: Sequence[Sequence[int]], device: torch.device, *, value: int = 0, left: bool = False
) -> tuple[Tensor, Tensor]:
    """The rows as one tensor, and the mask that is true at their own entries. Both [rows, longest]."""
    lengths = torch.tensor([len(row) for row in rows])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    mask = mask.flip(1) if left else mask
    entries = torch.tensor([entry for row in rows for entry in row], dtype=torch.long)
    return torch.full(mask.shape, value).masked_scatter(mask, entries).to(device), mask.to(device)


def pad_to_mask(values: Tensor, mask: Tensor) -> Tensor:
    """One value a real token [tokens] to [rows, longest], with zeros at the padding."""
    return values.new_zeros(mask.shape).masked_scatter(mask, values)


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """A value of no weight counts for nothing, even if it is not finite."""
    return (values.where(weights > 0, 0) * weights).sum() / weights.sum()


def next_values(values: Tensor) -> Tensor:
    """Shift [rows, length] left by one token, filling the last column with zero."""
    return torch.nn.functional.pad(values[:, 1:], (0, 1))
