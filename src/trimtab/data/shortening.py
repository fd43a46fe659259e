"""Shorten a dialogue so that it is still one: the system turn stays, and every turn keeps its role."""

from bisect import bisect_left
from itertools import accumulate
from typing import Protocol

from trimtab.data.content import Message, Messages, role_of, without_reasoning

SYSTEM_ROLES = ("system", "developer")


class Spelling(Protocol):
    def encode(self, prompt: Messages, /) -> list[int]: ...
    def ids(self, text: str, /) -> list[int]: ...
    def spelled(self, ids: list[int], /) -> str: ...


def shortened(codec: Spelling, prompt: Messages, limit: int) -> Messages:
    """Return a prompt of at most `limit` tokens, or the shortest one that the chat template allows.

    The oldest exchanges go first. If the last one is still too long, its longest texts are cut.
    """

    def excess(messages: Messages) -> int:
        return len(codec.encode(messages)) - limit

    if excess(prompt) <= 0:
        return prompt
    starts = [place for place, turn in enumerate(prompt) if role_of(turn) == "user"] or [0]
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: excess(since(prompt, start)) <= 0)
    kept = since(prompt, starts[first])
    texts = [codec.ids(turn["content"]) for turn in kept]
    cap, cut = max(map(len, texts)), kept
    while cap > 1 and (tokens := excess(cut)) > 0:
        cap = _lower_cap([min(len(ids), cap) for ids in texts], tokens)
        cut = [_capped(codec, turn, ids, cap) for turn, ids in zip(kept, texts, strict=True)]
    return cut


def reaches(codec: Spelling, turns: Messages, limit: int) -> list[int]:
    """Return for each turn the start of an exchange so far back that nothing before it fits in `limit` tokens."""
    lengths = [0, *accumulate(len(codec.ids(without_reasoning(turn["content"]))) + 1 for turn in turns)]
    starts = [0, *(place for place, turn in enumerate(turns) if role_of(turn) == "user")]
    return [starts[max(0, bisect_left(starts, end - limit, key=lengths.__getitem__) - 1)] for end in lengths[:-1]]


def since(prompt: Messages, start: int) -> Messages:
    """Return the turns from `start` on, after the system turns and with the tools."""
    first, *rest = [turn for turn in prompt[:start] if turn["role"] in SYSTEM_ROLES] + prompt[start:]
    return [first | {"tools": prompt[0]["tools"]} if "tools" in prompt[0] else first, *rest]


def _lower_cap(lengths: list[int], tokens: int) -> int:
    """Return the highest cap on these lengths that saves so many tokens. It is at least 1."""
    caps = range(max(lengths) - 1, 0, -1)
    place = bisect_left(caps, tokens, key=lambda cap: sum(max(0, length - cap) for length in lengths))
    return caps[place] if place < len(caps) else 1


def _capped(codec: Spelling, turn: Message, ids: list[int], cap: int) -> Message:
    """A system turn keeps its start, and any other its end."""
    if len(ids) <= cap:
        return turn
    text = codec.spelled(ids[:cap] if turn["role"] in SYSTEM_ROLES else ids[-cap:])
    return turn | {"content": text.strip("\ufffd ")}  # a cut may split a character
