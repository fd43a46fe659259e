"""Read the rows of data files, whatever their format."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.config.suffixes import DATA_SUFFIXES, data_suffix
from trimtab.data.formats.json_text import json_rows
from trimtab.data.formats.sheets import csv_rows
from trimtab.data.formats.text import check_compressed, compression_of, text_rows
from trimtab.data.prepared import prepared_rows
from trimtab.data.rows import Row
from trimtab.errors import InputError

if TYPE_CHECKING:
    from trimtab.data.sources import DataFile


def read_rows(files: Iterable["DataFile"], known: Collection[str]) -> Iterator[Row]:
    """Yield every row that is not blank. `known` holds the plain names by which a header is recognised."""
    for file in files:
        for name, path in _on_disk(file):
            try:
                yield from prepared_rows(path) if file.is_prepared else _read(name, path, known)
            except UnicodeDecodeError as error:
                raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error


def _on_disk(file: "DataFile") -> Iterable[tuple[str, Path]]:
    if file.path:
        return [(file.name, file.path)]
    from trimtab.store import hub_datasets  # its imports are slow, and local files need none of them

    return hub_datasets.download(file.name, str(file.revision))


def _read(name: str, path: Path, known: Collection[str]) -> Iterator[Row]:
    if compression := compression_of(name):
        check_compressed(name, path, compression)
    match data_suffix(name):
        case ".jsonl" | ".ndjson" | ".json":
            return json_rows(name, path)
        case ".csv" | ".tsv":
            return csv_rows(name, path, known)
        case ".txt":
            return text_rows(name, path)
        # pyarrow and openpyxl are slow to import, and a run with nothing new reads a few rows too.
        case ".parquet" | ".arrow" as suffix:
            from trimtab.data.formats.arrow import arrow_file_rows, parquet_file_rows

            return parquet_file_rows(name, path) if suffix == ".parquet" else arrow_file_rows(name, path)
        case ".xlsx":
            from trimtab.data.formats.workbook import workbook_rows

            return workbook_rows(name, path, known)
    raise InputError(f"{name}: save it as one of {', '.join(DATA_SUFFIXES)}.")
