"""The data's own good responses, which a model's responses and predictions are measured against."""

import heapq
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from trimtab.data.content import Content, Response, is_empty, is_learned, last_turn, turns_of

if TYPE_CHECKING:  # the training core runs without pydantic
    from trimtab.data.roles import Exchange, Roles

MOST_EXAMPLES = 256


class Example(NamedTuple):
    prompt: Content
    response: Response
    key: int  # of its conversation


def good_examples(
    roles: "Roles", role: str | None, is_wanted: Callable[[int, bool], bool], limit: int = MOST_EXAMPLES
) -> list[Example]:
    """Return the best response of a role's rows. `is_wanted` takes a row's split key, and whether it is held out."""

    def every(role: str) -> Iterator[Example]:
        for part in roles.parts(role):
            for each, held in roles.sided(part):
                if (response := _best(each, role)) and is_wanted(key := roles.key(each), held):
                    yield Example(*last_turn(each.prompt, response), key)  # no model writes a tool's turn

    return heapq.nsmallest(limit, every(role), key=lambda example: example.key) if role else []


def _best(exchange: "Exchange", role: str) -> Response | None:
    row, _, responses, grades, *_ = exchange
    is_good = len(set(grades)) > 1 if role == "preferences" else all(grades)
    if row.flaw or not is_good:
        return None
    best = responses[grades.index(max(grades)) if grades else 0]
    return best if is_learned(turns_of(best)[-1]) and not is_empty(best) else None
