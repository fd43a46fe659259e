"""Make values of cells: numbers, and the lists and objects that a table holds as text."""

import ast
import math
import re
import warnings
from typing import Any

from trimtab.data.formats.json_text import loads
from trimtab.data.rows import MAX_LITERAL_CHARACTERS, MAX_ROW_CHARACTERS, Row, too_long

_MISSING = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
_SPREADSHEET_ERRORS = ("#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#N/A", "#NUM!", "#NULL!", "#ERROR!")


def shown(cell: Any) -> str:
    text = repr(cell)
    return text if len(text) <= 40 else f"{text[:40]}..."


def is_missing(cell: Any) -> bool:
    """Return whether a cell that should hold a number holds none."""
    return cell is None or (isinstance(cell, str | float) and str(cell).strip().lower() in _MISSING)


def number(row: Row, column: str, cell: Any) -> float:
    """Return a finite number. Where semicolons part a file's cells, a comma is its decimal mark."""
    has_decimal_comma = isinstance(cell, str) and (row.separator or "").startswith(";")
    try:
        if math.isfinite(value := float(cell.replace(",", ".") if has_decimal_comma else cell)):
            return value
    except (TypeError, ValueError, OverflowError):
        pass
    raise row.error(f"in {column}, {shown(cell)} is not a number that can be used. Write it like 4 or -0.5.")


def checked_text(row: Row, text: str) -> str:
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_long(row.where, "Shorten it.")
    if re.search("[\ud800-\udfff]", text):
        raise row.error("its text holds half of a Unicode character, as if it was cut there. Remove it.")
    if row.separator is not None and text in _SPREADSHEET_ERRORS:
        raise row.error(f"it holds {text}, where a spreadsheet took a text for a formula. Put the text back.")
    return text


def structured(row: Row, cell: Any) -> Any:
    """Return the list or object that a text spells, in JSON or as pandas writes one. Any other cell stays as it is."""
    if not (isinstance(cell, str) and (text := cell.strip()).startswith(("[", "{"))):
        return cell
    try:
        return loads(text)
    except ValueError:
        pass
    if len(text) > MAX_LITERAL_CHARACTERS:
        raise row.error(
            f"a list in Python's notation is past the limit of {MAX_LITERAL_CHARACTERS:,} characters. Write it as JSON."
        )
    # numpy puts no commas between entries, and Python would join two texts that have none between them.
    text = re.sub(_NUMPY_GAP, lambda match: match[1] + ", " * bool(match[2]), text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        return cell


# A text, a number or a closing bracket, and the space after it if another entry follows. An open text runs to the end.
_NUMPY_GAP = re.compile(
    r"""('(?:[^'\\]|\\.?)*+(?:'|\Z)|"(?:[^"\\]|\\.?)*+(?:"|\Z)|[\d.]++|[]}])(\s++(?=['"[{\d-]))?""", re.DOTALL
)


GOOD_LABELS = ("true", "1", "yes", "good", "up", "pass", "\N{THUMBS UP SIGN}")
BAD_LABELS = ("false", "0", "-1", "no", "bad", "down", "fail", "\N{THUMBS DOWN SIGN}")


def thumb(label: Any) -> bool | None:
    """Return whether a label says that a response is good, or None if it says neither."""
    word = re.sub(r"^thumbs?[ _-]?|\.0$", "", str(label).strip().lower())
    return True if word in GOOD_LABELS else False if word in BAD_LABELS else None
