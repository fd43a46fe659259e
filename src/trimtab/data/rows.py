"""A row of a data file, with its place for error messages and a record of how it was read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trimtab.errors import InputError


@dataclass
class Row:
    where: str
    cells: dict[str, Any]
    separator: str | None = None  # of a CSV file's cells; empty for a workbook, and None for any other format
    is_first: bool = False  # below a header

    def __post_init__(self) -> None:
        if not isinstance(self.cells, dict):
            raise self.error('a row must be an object, such as {"prompt": "..."}.')
        self.plain = {plain_name(name): cell for name, cell in self.cells.items()}
        self.has_twins = len(self.plain) < len(self.cells)  # names that differ only in case or spacing
        self.layout = ""
        self.uses: dict[str, str] = {}  # the role that each column played, by its plain name
        self.remarks: list[str] = []
        self.flaw: str | None = None  # why it cannot be learned from

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")


def plain_name(column: str) -> str:
    return "_".join(column.lower().split())


@contextmanager
def blaming(row: Row) -> Iterator[None]:
    """Add the row's place to any InputError."""
    try:
        yield
    except InputError as error:
        raise row.error(str(error)) from error
