"""Fit sequences to a length limit. A prompt loses its start, a response its end."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from trimtab.data.codec import Codec
from trimtab.data.content import Content, Prompt, shared_length
from trimtab.data.shortening import shortened

log = logging.getLogger(__name__)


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


def fit_prompts(codec: Codec, prompts: Sequence[Prompt], limit: int, name: str) -> list[Prompt]:
    """Cut prompts to the limit, and say how many that were."""
    if cut := sum(len(prompt.ids) > limit for prompt in prompts):
        log.warning(
            "%s: %d of %d prompts were cut to %d tokens, to fit max_length or to leave the model room for a response.",
            name,
            cut,
            len(prompts),
            limit,
        )
    return [each if len(each.ids) <= limit else codec.prompt(each.content, limit, each.columns) for each in prompts]
