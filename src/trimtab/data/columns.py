"""Find a row's cells by their role."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trimtab.data.tables import Row, plain_name, read_rows
from trimtab.store.sources import DataFile

_SIDES = ("response", "text", "answer", "output", "completion")

# The names that common tools give each role, first choice first.
NAMES = {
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
}


class Columns:
    """By the name in `data.columns` or a usual one, in any letter case."""

    def __init__(self, renamed: Mapping[Any, str]) -> None:
        self.renamed = renamed
        self.names = NAMES | {role: (plain_name(name), *NAMES[role][:1]) for role, name in renamed.items()}

    def rows(self, files: Iterable[DataFile]) -> Iterator[Row]:
        return read_rows(files, {name for names in self.names.values() for name in names})

    def get(self, row: Row, role: str) -> Any:
        return next((row.plain[name] for name in self.names[role] if row.plain.get(name) is not None), None)

    def has(self, row: Row, role: str) -> bool:
        return not row.plain.keys().isdisjoint(self.names[role])

    def need(self, row: Row, role: str) -> Any:
        if not self.has(row, role):
            raise row.error(
                f"it has no {self.renamed.get(role, role)} column, only {', '.join(row.cells) or 'nothing'}. "
                f"Name yours in the config: data.columns: {{{role}: NAME}}."
            )
        return self.get(row, role)


def number(row: Row, cell: Any) -> float:
    try:
        if math.isfinite(value := float(cell)):
            return value
    except (TypeError, ValueError):
        pass
    raise row.error(f"{str(cell)[:40]!r} is not a number. Write it like 4 or -0.5.")
