"""Excel workbooks. Every cell is read as the text that a CSV export would hold."""

import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape

from trimtab.data.formats.sheets import Placed, header_score, no_header, too_wide, under_header
from trimtab.data.rows import HEADER_LINES, MAX_COLUMNS, MAX_SHEET_ROWS, MAX_WORKBOOK_BYTES, Row, check_expansion
from trimtab.errors import InputError

# In read-only mode, which streams a sheet, openpyxl reports neither merged cells nor formulas that have no value.
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})"')
_UNCALCULATED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^<]*<f[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def workbook_rows(name: str, path: Path, known: Collection[str]) -> Iterator[Row]:
    """Yield the rows of the visible sheet whose header has the most known columns."""
    with path.open("rb") as file, _explaining(name):
        with ZipFile(file) as archive:
            _check_size(name, path, archive)
        with warnings.catch_warnings(action="ignore"):  # about styles and other parts that hold no data
            book = load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheet, skipped = _find_header(name, book, known)
        records = _records(name, sheet, _merged_rows(name, sheet))
        yield from under_header(islice(records, skipped, None), known, "")


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    """openpyxl has no error of its own for a damaged workbook. It raises whatever the damage leads to."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{name} is damaged, locked by a password, or not what its name says ({error}). Save it again as .xlsx."
        ) from error


def _check_size(name: str, path: Path, archive: ZipFile) -> None:
    unpacked = sum(part.file_size for part in archive.infolist())
    if unpacked > MAX_WORKBOOK_BYTES:
        raise InputError(f"{name} unpacks to more than 256 MB, the limit for a workbook. Save it as CSV.")
    check_expansion(name, path.stat().st_size, unpacked, free=2**22)
    for part in archive.infolist():  # a picture, which hardly shrinks, must not hide a part that does
        check_expansion(name, part.compress_size, part.file_size, free=2**22)


def _find_header(name: str, book: Any, known: Collection[str]) -> tuple[Any, int]:
    """Return the sheet that holds the data, and the number of rows above its header."""
    found = {
        (sheet, skipped): header_score(cells, known)
        for sheet in book.worksheets
        if sheet.sheet_state == "visible"
        for skipped, (_, cells) in enumerate(islice(_records(name, sheet, {}), HEADER_LINES))
    }
    if not (most := max(found.values(), default=0)):
        raise no_header(name)
    best = [place for place in found if found[place] == most]
    if len(titles := list(dict.fromkeys(sheet.title for sheet, _ in best))) > 1:
        raise InputError(
            f"{name}: the sheets {titles[0]} and {titles[1]} both hold data. Hide one, or save each as its own file."
        )
    return best[0]


def _merged_rows(name: str, sheet: Any) -> dict[tuple[int, int], int]:
    """Return the last row of each cell that is merged downwards, by its first row and its column from 0."""
    merged, text = {}, b""
    with sheet._get_source() as source:
        while more := source.read(2**20):
            text = text[-(2**14) :] + more  # a tag may span two reads
            if formula := _UNCALCULATED.search(text):
                raise InputError(
                    f"{name}, sheet {sheet.title}: the formula in {formula[1].decode()} has no saved value. "
                    "Open the workbook in a spreadsheet program, and save it."
                )
            for column, top, _, bottom in (range_boundaries(cells.decode()) for cells in _MERGED.findall(text)):
                merged[top, column - 1] = bottom
    return merged


def _records(name: str, sheet: Any, merged: dict[tuple[int, int], int]) -> Placed:
    """Yield every row from the first. A cell that is merged downwards stands in each of its rows."""
    sheet.reset_dimensions()  # some programs state a wrong size
    carried: dict[int, tuple[str, int]] = {}  # by column: the text, and the last row that it covers
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        where = f"{name}, sheet {sheet.title}, row {number}"
        if number > MAX_SHEET_ROWS:
            raise InputError(f"{where} is past the limit of {MAX_SHEET_ROWS:,} rows in a sheet. Save it as CSV.")
        if values[MAX_COLUMNS:].count(None) < len(values) - MAX_COLUMNS:
            raise too_wide(where)
        cells = list(map(_text, values[:MAX_COLUMNS]))
        carried = {column: (text, last) for column, (text, last) in carried.items() if last >= number}
        for column, (text, _) in carried.items() if any(cells) else ():
            cells += [""] * (column + 1 - len(cells))
            cells[column] = text
        carried |= {n: (text, merged[number, n]) for n, text in enumerate(cells) if (number, n) in merged}
        yield where, cells


def _text(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return "" if value is None else unescape(str(value))
