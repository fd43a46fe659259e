"""Fit sequences to a length limit. A prompt loses its start, a response its end."""

from typing import NamedTuple

from trimtab.data.codec import Codec, shared_length


class Fitted(NamedTuple):
    shared: list[int]
    tails: list[list[int]]
    truncated: bool


def fit(codec: Codec, shared: list[int], tails: list[list[int]], limit: int) -> Fitted:
    """When both are long, each gets half."""
    limit, longest = min(limit, codec.context), max(map(len, tails))
    kept = codec.keep_end(shared, max(limit - longest, limit // 2))
    return Fitted(kept, [tail[: limit - len(kept)] for tail in tails], len(shared) + longest > limit)


def fit_comparison(codec: Codec, sequences: list[list[int]], limit: int) -> Fitted:
    """The tails start where the sequences first differ, so a cut keeps a pair's first difference."""
    shared = min(shared_length(sequences), min(map(len, sequences)) - 1)
    return fit(codec, sequences[0][:shared], [ids[shared:] for ids in sequences], limit)
