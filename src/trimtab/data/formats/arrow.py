"""Parquet files, and the Arrow files that `datasets` writes with `save_to_disk`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from trimtab.data.rows import MAX_ROW_BYTES, Row, check_expansion
from trimtab.errors import InputError

BATCH_ROWS = 1024


def parquet_file_rows(name: str, path: Path) -> Iterator[Row]:
    return _rows(name, _parquet_batches(name, path))


def arrow_file_rows(name: str, path: Path) -> Iterator[Row]:
    return _rows(name, _arrow_batches(name, path))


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
        for batch in pa.ipc.open_stream(file):
            check_expansion(name, path.stat().st_size, max(batch.get_total_buffer_size(), batch.num_rows))
            batch.validate(full=True)  # the stream is not checked as it is read
            yield from (batch.slice(start, BATCH_ROWS) for start in range(0, batch.num_rows, BATCH_ROWS))


def _rows(name: str, batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    number = 0
    try:
        for batch in batches:
            if len(set(batch.schema.names)) < batch.num_columns:
                raise InputError(f"{name}: two of its columns have the same name. Rename one.")
            is_small = batch.nbytes <= MAX_ROW_BYTES
            for part in [batch] if is_small else (batch.slice(row, 1) for row in range(batch.num_rows)):
                if part.nbytes > MAX_ROW_BYTES:
                    raise InputError(f"{name}, row {number + 1} is past the limit of 16 MB. Shorten it.")
                for cells in part.to_pylist():
                    number += 1
                    yield Row(f"{name}, row {number}", cells)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{name} is cut short, or is not what its name says: {error}") from error
