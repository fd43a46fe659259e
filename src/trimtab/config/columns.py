"""The roles that a data file's columns can play, and the names that common tools give them, first choice first."""

_SIDES = ("response", "text", "answer", "output", "completion")
COLUMN_NAMES = {
    "prompt": ("prompt", "query", "question", "conversations", "messages", "instruction", "input"),
    "chosen": ("chosen", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_messages", "non_preferred_output"),
    "responses": ("responses",),
    "best": ("best",),
    "ratings": ("ratings", "scores"),
    "ranks": ("ranks",),
    "ranking": ("ranking",),
    "first": tuple(side + mark for side in _SIDES for mark in ("_a", "_1", "1")),
    "second": tuple(side + mark for side in _SIDES for mark in ("_b", "_2", "2")),
    "winner": ("winner", "preferred_text", "preferred", "preference"),
    "text": ("text",),
    "response": ("response", "completion"),
    "reward": ("reward", "rating"),
    "label": ("label",),
}
