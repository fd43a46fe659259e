"""Recognise data that release 0.1.0 misread, so that what it made of that data is not found under the same key."""

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

from trimtab.config.columns import COLUMN_NAMES
from trimtab.config.locations import data_suffix
from trimtab.data.columns import Columns
from trimtab.data.layouts import CONTEXT_BESIDE
from trimtab.data.messages import is_transcript, read_messages, spells_messages
from trimtab.data.prompt_parts import looks_like_prefill
from trimtab.data.rows import Row
from trimtab.data.tables import read_rows
from trimtab.errors import InputError

if TYPE_CHECKING:
    from trimtab.data.sources import DataFile

# The rows that are looked at. A night with nothing new must stay quick.
ROWS_IN_ALL, ROWS_OF_EACH_FILE = 10_000, 100


def was_misread(files: Sequence["DataFile"]) -> bool:
    """Return whether that release misread any of the files' first rows."""
    columns, count = Columns({}), max(ROWS_OF_EACH_FILE, ROWS_IN_ALL // len(files))
    readable = (file for file in files if data_suffix(file.name) not in (".xlsx", ".arrow"))
    rows = (row for file in readable for row in islice(read_rows([file], columns.known), count))
    try:
        return any(columns.not_data(row) or _is_read_anew(row) for row in rows)
    except InputError:  # `tokenize` will explain it
        return False


def _is_read_anew(row: Row) -> bool:
    cells = row.plain
    column = next((name for name in COLUMN_NAMES["prompt"] if cells.get(name) is not None), "")
    asks_about_context = any(own in cells and cells[own] == cells.get(column) for own in CONTEXT_BESIDE)
    return bool(
        cells.keys() & {*COLUMN_NAMES["system"], *COLUMN_NAMES["history"]}
        or (asks_about_context and cells.get("context"))
        or any(map(spells_messages, cells.values()))
        or (not column and is_transcript(cells.get("chosen")))
        or (row.separator or "").endswith(" ")
        or _closes_with_more_than_an_answer(row, column)
    )


def _closes_with_more_than_an_answer(row: Row, column: str) -> bool:
    """That release removed a prefill, and took a dialogue's chosen answer for part of its prompt."""
    turns = row.plain.get(column)
    if not (isinstance(turns, list) and len(turns) > 1 and isinstance(turns[-1], dict)):
        return False
    [last] = read_messages(row, turns[-1:])
    is_pair = not row.plain.keys().isdisjoint(COLUMN_NAMES["rejected"])
    return last["role"] == "assistant" and (is_pair or looks_like_prefill(column, last["content"]))
