"""Fit sequences to a length limit. A prompt loses its start, a response its end."""

from typing import NamedTuple

from trimtab.data.codec import Codec
from trimtab.data.content import Content, shared_length
from trimtab.data.shortening import shortened


class Fitted(NamedTuple):
    shared: list[int]
    tails: list[list[int]]
    truncated: bool
    lost: int  # the tokens that were cut from the start


def fit(codec: Codec, shared: list[int], tails: list[list[int]], limit: int, is_chat: bool = False) -> Fitted:
    """When both are long, each gets half. A chat prompt has been shortened by turns, so it stays whole if it can."""
    limit, longest = min(limit, codec.context), max(map(len, tails))
    kept = shared if is_chat and len(shared) < limit else codec.keep_end(shared, codec.room_beside(longest, limit))
    cut_tails = [tail[: limit - len(kept)] for tail in tails]
    return Fitted(kept, cut_tails, len(shared) + longest > limit, len(shared) - len(kept))


def fit_comparison(codec: Codec, sequences: list[list[int]], limit: int, is_chat: bool = False) -> Fitted:
    """The tails start where the sequences first differ, so a cut keeps a pair's first difference."""
    shared = min(shared_length(sequences), min(map(len, sequences)) - 1)
    return fit(codec, sequences[0][:shared], [ids[shared:] for ids in sequences], limit, is_chat)


def leaving_room(codec: Codec, prompt: Content, length: int, limit: int) -> Content:
    """Return a chat prompt shortened to fit beside its response, given the `length` of the two together."""
    if isinstance(prompt, str) or length <= min(limit, codec.context):
        return prompt
    return shortened(codec, prompt, codec.room_beside(length - len(codec.encode(prompt)), limit))
