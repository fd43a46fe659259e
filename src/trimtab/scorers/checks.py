"""Helpers for scorers that read a prompt's columns, or check and quote what others give them."""

from typing import Any

from trimtab.errors import InputError
from trimtab.scorers.base import Completions

MAX_SCORE = 1e18  # its square still fits in float32
QUOTED_CHARACTERS = 400


def quoted(value: object) -> str:
    """Return a value's repr for a message, without its middle if it is long."""
    text, half = repr(value), QUOTED_CHARACTERS // 2
    return text if len(text) <= QUOTED_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def columns_as_lists(batch: Completions) -> dict[str, list[Any]]:
    """Return each column with one cell for each response. A row that lacks the column gives None."""
    rows = batch.columns or []
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def cells_of(batch: Completions, column: str, scorer: str) -> list[Any]:
    """Return a column that a scorer cannot do without. Its name may be in any letter case.

    In mixed data a whole batch may lack it by chance, so only `validate` can tell that the name is wrong.
    """
    if batch.columns is None:
        raise InputError(f"The scorer {scorer} needs the column {column!r}, which only data.prompts can give it.")
    return [row.get(column, _folded(row).get(column.casefold())) for row in batch.columns]


def _folded(row: dict[str, Any]) -> dict[str, Any]:
    return {name.casefold(): cell for name, cell in row.items()}
