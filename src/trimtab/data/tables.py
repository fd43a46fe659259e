"""Read the rows of data files, whatever their format."""

import gzip
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from trimtab.config.locations import DATA_SUFFIXES, HubId, data_suffix
from trimtab.data.formats.json_text import json_rows
from trimtab.data.formats.sheets import csv_rows
from trimtab.data.formats.text import check_gzip, is_gzipped, text_rows
from trimtab.data.rows import Row
from trimtab.errors import InputError

if TYPE_CHECKING:
    from trimtab.data.sources import DataFile


def read_rows(files: Iterable["DataFile"], known: Collection[str]) -> Iterator[Row]:
    """Yield every row that is not blank. `known` holds the plain names by which a header is recognised."""
    for file in files:
        try:
            yield from _read(file, known)
        except UnicodeDecodeError as error:
            raise InputError(f"{file.name} is not UTF-8 text. Save it as UTF-8.") from error
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise InputError(f"{file.name} is damaged, cut short, or not what its name says: {error}") from error


def _read(file: "DataFile", known: Collection[str]) -> Iterator[Row]:
    name, path = file.name, file.path
    if path is None:
        return (Row(f"{name}, row {number}", cells) for number, cells in enumerate(_hub_rows(file), start=1))
    if is_gzipped(name):
        check_gzip(name, path)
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


def _hub_rows(file: "DataFile") -> Iterable[dict[str, Any]]:
    import datasets

    from trimtab.store import hub

    name, _, configuration, split = HubId.parse(file.name)
    with hub.explained(name):
        try:
            return datasets.load_dataset(name, configuration, split=split or "train", revision=file.revision)
        except ValueError as error:
            raise InputError(f"{file.name}: {error} Write it as owner/name[:configuration]:split.") from error
