"""The roles that a data file's columns can play, and the names that common tools give them, first choice first.

A dotted name reaches inside a column: `answers.rank` is the `rank` of each object in `answers`.
"""


def _sides(kinds: tuple[str, ...], letter: str, digit: int) -> tuple[str, ...]:
    return tuple(kind + mark for kind in kinds for mark in (f"_{letter}", f"_{digit}", f"{digit}"))


def _inside_lists(*fields: str) -> tuple[str, ...]:
    return tuple(f"{column}.{field}" for column in _LISTS for field in fields)


_LISTS = ("responses", "completions", "generations", "answers", "candidates")
_TEXTS = ("response", "text", "answer", "output", "completion")
COLUMN_NAMES = {
    "prompt": ("prompt", "query", "question", "conversations", "messages", "instruction", "input"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "context": ("context",),
    "chosen": ("chosen", "chosen_messages", "preferred_output", "chosen_response"),
    "rejected": ("rejected", "rejected_messages", "non_preferred_output", "rejected_response"),
    "responses": ("responses", *_LISTS[1:], *_inside_lists(*_TEXTS)),
    "best": ("best",),
    "ratings": ("ratings", "scores", *_inside_lists("rating", "score")),
    "ranks": ("ranks", *_inside_lists("rank")),
    "ranking": ("ranking",),
    "first": (*_sides(_TEXTS, "a", 1), "first"),
    "second": (*_sides(_TEXTS, "b", 2), "second"),
    "winner": ("winner", "preferred_text", "preferred", "preference"),
    "first_rating": _sides(("rating", "score"), "a", 1),
    "second_rating": _sides(("rating", "score"), "b", 2),
    "text": ("text",),
    "response": ("response", "completion"),
    "reward": ("reward", "rating"),
    "label": ("label", "kto_tag"),
}
PROMPT_ROLES = ("prompt", "system", "history", "context")
