"""Read the rows of a file, each with its place for error messages.

Text formats are parsed by the standard library, since `datasets` and pyarrow guess types (007 becomes 7) and
do not say which line is wrong.
"""

import csv
import gzip
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from trimtab.config.locations import DATA_SUFFIXES, HubId, data_suffix
from trimtab.data.sources import DataFile
from trimtab.errors import InputError
from trimtab.store import hub

MAX_ROW_CHARACTERS = 2**22
HEADER_LINES = 20

Placed = Iterator[tuple[str, Any]]


@dataclass
class Row:
    where: str
    cells: dict[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.cells, dict):
            raise self.error('a row must be an object, such as {"prompt": "..."}.')
        self.plain = {plain_name(name): cell for name, cell in self.cells.items()}

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")


def plain_name(column: str) -> str:
    return "_".join(column.lower().split())


def read_rows(files: Iterable[DataFile], columns: Collection[str]) -> Iterator[Row]:
    """Every row that is not blank. `columns` are the plain names by which a CSV header is recognised."""
    for file in files:
        try:
            for place, cells in _read(file, columns):
                yield Row(f"{file.name}, {place}", {"text": cells} if isinstance(cells, str) else cells)
        except UnicodeDecodeError as error:
            raise InputError(f"{file.name} is not UTF-8 text. Save it as UTF-8.") from error
        except (pa.ArrowException, gzip.BadGzipFile, EOFError) as error:
            raise InputError(f"{file.name} is cut short, or is not what its name says: {error}") from error
        except RecursionError as error:
            raise InputError(f"{file.name} is nested hundreds of levels deep. Flatten its rows.") from error


def _read(file: DataFile, columns: Collection[str]) -> Placed:
    if file.path is None:
        return _numbered(_hub_rows(file))
    match data_suffix(file.name):
        case ".jsonl" | ".ndjson" | ".json":
            return _json(file.name, file.path)
        case ".csv" | ".tsv":
            return _csv(file.name, file.path, columns)
        case ".txt":
            return _plain_text(file.name, file.path)
        case ".parquet":
            return _numbered(parquet_rows(file.path))
    raise InputError(f"{file.name}: save it as one of {', '.join(DATA_SUFFIXES)}.")


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    for batch in pq.ParquetFile(path, pre_buffer=False).iter_batches(1024, use_threads=False):
        yield from batch.to_pylist()


def _hub_rows(file: DataFile) -> Iterable[dict[str, Any]]:
    import datasets

    name, _, configuration, split = HubId.parse(file.name)
    with hub.explained(name):
        try:
            return datasets.load_dataset(name, configuration, split=split or "train", revision=file.revision)
        except ValueError as error:
            raise InputError(f"{file.name}: {error} Write it as owner/name[:configuration]:split.") from error


def _numbered(rows: Iterable[Any]) -> Placed:
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


def _open(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig")


def _lines(name: str, path: Path) -> Iterator[tuple[int, str]]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise InputError(
                    f"{name}, line {number} is past the limit of {MAX_ROW_CHARACTERS:,} characters. "
                    "Put one row on each line."
                )
            yield number, line


def _plain_text(name: str, path: Path) -> Placed:
    """One text a line. If every line ends in a tab and a number, those are the texts' rewards."""
    labelled = all(re.search(r"\t-?\d+(\.\d+)?$", line.rstrip()) for _, line in _lines(name, path) if line.strip())
    for number, line in _lines(name, path):
        if line := line.strip():
            text, _, reward = line.rpartition("\t")
            yield f"line {number}", {"text": text.strip(), "reward": reward} if labelled else line


def _json(name: str, path: Path) -> Placed:
    """One array, or one value a line. Both are commonly called .json."""
    with _open(path) as file:
        is_array = file.read(4096).lstrip().startswith("[")
    number = 1
    try:
        if is_array:
            with _open(path) as file:
                yield from _numbered(json.load(file))
        else:
            for number, line in _lines(name, path):
                if line.strip():
                    yield f"line {number}", json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {number + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            "The file must be one array of rows, or have one row on each line."
        ) from error


def _csv(name: str, path: Path, columns: Collection[str]) -> Placed:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    skipped, delimiter = _find_header(name, path, columns)
    reader = csv.reader(
        (line for _, line in islice(_lines(name, path), skipped, None)), delimiter=delimiter, strict=True
    )
    number = skipped + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        names = [plain_name(cell) for cell in header]
        if twice := [column for column in columns if names.count(column) > 1]:
            raise InputError(f"{name}, line {number}: two columns are called {twice[0]}. Rename one.")
        named = [index for index, cell in enumerate(header) if cell]
        number = skipped + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells)) and cells != header:
                if len(cells) <= named[-1] or any(map(str.strip, cells[named[-1] + 1 :])):
                    raise InputError(
                        f"{name}, line {number} has {len(cells)} cells, and the header has {named[-1] + 1}. "
                        f"Put quotes around any text that holds {delimiter!r} or a line break."
                    )
                yield f"line {number}", {header[index]: cells[index] for index in named}
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{name}, line {number}: {error}. A quoted cell must end with ", and a quote inside it is "".'
        ) from error


def _find_header(name: str, path: Path, columns: Collection[str]) -> tuple[int, str]:
    """The lines above the header, and the delimiter: where most known column names are found."""
    lines = [line for _, line in islice(_lines(name, path), HEADER_LINES)]
    found = {
        (row, delimiter): len({plain_name(cell.strip().strip('"')) for cell in line.split(delimiter)} & {*columns})
        for row, line in enumerate(lines)
        for delimiter in ("\t,;|" if data_suffix(name) == ".tsv" else ",;\t|")
    }
    if not any(found.values()):
        raise InputError(
            f"{name}: its first {HEADER_LINES} lines have no header with a known column "
            f"({', '.join(sorted(columns)[:8])}, ...). Add a header, or name your columns in data.columns."
        )
    return max(found, key=lambda place: found[place])


@contextmanager
def blaming(row: Row) -> Iterator[None]:
    """Add the row's place to any InputError."""
    try:
        yield
    except InputError as error:
        raise row.error(str(error)) from error
