"""Parquet files, and Arrow files such as those that `datasets` writes with `save_to_disk`."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trimtab.data.formats.arrow_values import Place, Restore, fractions, restorer
from trimtab.data.rows import MAX_ROW_BYTES, Row, check_expansion
from trimtab.errors import InputError

BATCH_ROWS = 1024


def parquet_file_rows(name: str, path: Path) -> Iterator[Row]:
    return _rows(name, lambda: _parquet_batches(name, path))


def arrow_file_rows(name: str, path: Path) -> Iterator[Row]:
    return _rows(name, lambda: _arrow_batches(name, path))


def _parquet_batches(name: str, path: Path) -> Iterator[pa.RecordBatch]:
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        groups, size = list(map(file.metadata.row_group, range(file.num_row_groups))), path.stat().st_size
        # A run of equal values is stored once, so the number of values counts beside their bytes.
        check_expansion(name, size, sum(max(g.total_byte_size, 4 * g.num_rows * g.num_columns) for g in groups))
        file.scan_contents()  # it raises an error for a damaged column, on which `group.column` would abort
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        sizes = [max(chunk.total_uncompressed_size, 4 * chunk.num_values, 1) for chunk in chunks]
        check_expansion(name, size, sum(sizes))
        # Each row of a batch may repeat one value that is nearly as large as its column.
        rows = min(BATCH_ROWS, max(16, 2**27 // max(sizes, default=1)))
        yield from file.iter_batches(rows, use_threads=False)


def _arrow_batches(name: str, path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        is_indexed = file.read(6) == b"ARROW1"  # as pandas and Polars write it
        file.seek(0)
        if is_indexed:
            indexed = pa.ipc.open_file(file)
            batches = map(indexed.get_batch, range(indexed.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            check_expansion(name, path.stat().st_size, max(batch.get_total_buffer_size(), batch.num_rows))
            batch.validate(full=True)  # the stream is not checked as it is read
            yield from (batch.slice(start, BATCH_ROWS) for start in range(0, batch.num_rows, BATCH_ROWS))


def _rows(name: str, batches: Callable[[], Iterator[pa.RecordBatch]]) -> Iterator[Row]:
    @cache
    def widened() -> set[Place]:
        """It takes a pass over the file, which is made only if messages or tools hold floats."""
        return {place for batch in batches() for place in fractions(batch.to_struct_array())}

    number = 0
    try:
        for batch in batches():
            if len(set(batch.schema.names)) < batch.num_columns:
                raise InputError(f"{name}: two of its columns have the same name. Rename one.")
            restore = restorer(pa.struct(batch.schema), lambda place: place in widened())
            is_small = batch.nbytes <= MAX_ROW_BYTES
            for part in [batch] if is_small else (batch.slice(row, 1) for row in range(batch.num_rows)):
                if part.nbytes > MAX_ROW_BYTES:
                    raise InputError(f"{name}, row {number + 1} is past the limit of 16 MB. Shorten it.")
                for cells in part.to_pylist():
                    number += 1
                    yield _row(f"{name}, row {number}", cells, restore)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{name} is cut short, or is not what its name says: {error}") from error


def _row(where: str, cells: dict[str, Any], restore: Restore) -> Row:
    try:
        return Row(where, restore(cells))
    except ValueError as error:
        raise InputError(f"{where}: a cell of the JSON type is not valid ({error}). Mend it.") from error
