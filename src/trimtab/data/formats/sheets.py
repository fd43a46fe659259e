"""Tables with a header: CSV and TSV files, and what they share with workbooks.

The standard library parses them, since `datasets` and pyarrow guess types (007 becomes 7) and do not say which line
is wrong.
"""

import csv
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path

from trimtab.config.suffixes import data_suffix
from trimtab.data.formats.text import numbered_lines
from trimtab.data.rows import HEADER_LINES, MAX_COLUMNS, MAX_ROW_CHARACTERS, Row, plain_name, too_long
from trimtab.errors import InputError

ANY_NAME = "*"  # among the known names, it lets a header have none of the others

Placed = Iterator[tuple[str, list[str]]]  # each row's place, and its cells


def csv_rows(name: str, path: Path, known: Collection[str]) -> Iterator[Row]:
    lines = [line for _, line in islice(numbered_lines(name, path), HEADER_LINES)]
    found = {
        (skipped, delimiter): header_score(line.split(delimiter, MAX_COLUMNS), known)
        for skipped, line in enumerate(lines)
        for delimiter in ("\t,;|" if data_suffix(name) == ".tsv" else ",;\t|")
    }
    if not any(found.values()):
        raise no_header(name)
    skipped, separator = max(found, key=lambda place: found[place])
    if 0 < lines[skipped].count(f"{separator} ") == lines[skipped].count(separator):
        separator += " "
    return under_header(_records(name, path, skipped, separator), known, separator)


def header_score(cells: Iterable[str], known: Collection[str]) -> int:
    """The header is the first row that scores most. A known name counts for more than having several cells."""
    names = {plain_name(cell.strip().strip('"')) for cell in cells if len(cell) < 1000} - {""}
    return 2 * sum(name in known for name in names) or int(ANY_NAME in known and len(names) > 1)


def no_header(name: str) -> InputError:
    return InputError(
        f"{name}: its first {HEADER_LINES} lines have no header with a known column "
        "(prompt, chosen, rejected, response, text, ...). Add a header, or name your columns in data.columns."
    )


def under_header(records: Placed, known: Collection[str], separator: str) -> Iterator[Row]:
    """Yield the rows that are not blank. The first record is the header, and `separator` is empty for a workbook."""
    where, cells = next(records)
    header = [cell.strip() for cell in cells]
    names, is_first = _column_names(where, header, known), True
    for where, cells in records:
        if not any(map(str.strip, cells)) or cells == header:
            continue
        if separator and (len(cells) < len(names) or any(map(str.strip, cells[len(names) :]))):
            raise InputError(
                f"{where} has {len(cells)} cells, and the header has {len(names)}. "
                f"Put quotes around any text that holds {separator[0]!r} or a line break."
            )
        cells += [""] * (len(names) - len(cells))
        named = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        others = {f"column {n}": cell for n, cell in enumerate(cells, 1) if cell.strip() and not any(names[n - 1 : n])}
        yield Row(where, others | named, separator, is_first)
        is_first = False


def _column_names(where: str, header: list[str], known: Collection[str]) -> list[str]:
    """Return the names up to the last one. A repeated name gets its column's number, unless it has a role."""
    width = max((number for number, name in enumerate(header, 1) if name), default=0)
    if width > MAX_COLUMNS:
        raise too_wide(where)
    names, seen = [], set()
    for number, name in enumerate(header[:width], 1):
        is_repeated = bool(name) and plain_name(name) in seen
        if is_repeated and plain_name(name) in known:
            raise InputError(f"{where}: two columns are called {plain_name(name)}. Rename one.")
        seen.add(plain_name(name))
        names.append(f"{name} (column {number})" if is_repeated else name)
    return names


def too_wide(where: str) -> InputError:
    return InputError(f"{where} has more than {MAX_COLUMNS:,} columns, the limit. Remove those that are not needed.")


def _records(name: str, path: Path, skipped: int, separator: str) -> Placed:
    where, length = f"{name}, line {skipped + 1}", 0

    def lines() -> Iterator[str]:
        nonlocal length
        for _, line in islice(numbered_lines(name, path), skipped, None):
            if (length := length + len(line)) > MAX_ROW_CHARACTERS:
                raise too_long(where, 'If its row is not that long, a quoted cell lacks its closing ".')
            yield line

    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(lines(), delimiter=separator[0], skipinitialspace=separator.endswith(" "), strict=True)
    try:
        for cells in reader:
            yield where, cells
            where, length = f"{name}, line {skipped + reader.line_num + 1}", 0
    except csv.Error as error:
        raise InputError(f'{where}: {error}. A quoted cell must end with ", and a quote inside it is "".') from error
