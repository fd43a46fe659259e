"""Find a row's cells by their role."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trimtab.config.columns import COLUMN_NAMES
from trimtab.data.sources import DataFile
from trimtab.data.tables import Row, plain_name, read_rows


class Columns:
    """By the name in `data.columns` or a usual one, in any letter case."""

    def __init__(self, renamed: Mapping[Any, str]) -> None:
        self.renamed = renamed
        self.names = COLUMN_NAMES | {
            role: (plain_name(name), *COLUMN_NAMES[role][:1]) for role, name in renamed.items()
        }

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
