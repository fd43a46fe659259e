"""The Parquet tables that stages hand to each other."""

import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trimtab.data.content import Prompt

T = TypeVar("T")

IDS = pa.list_(pa.int32())
COMPARISONS = pa.schema(
    {"shared": IDS, "tails": pa.list_(IDS), "best": IDS, "common": pa.int32(), "prompt_id": pa.int64()}
)
DEMONSTRATIONS = pa.schema({"ids": IDS, "trained": pa.list_(pa.bool_()), "prompt_id": pa.int64()})
PROMPTS = pa.schema({"prompt": pa.string(), "ids": IDS, "held_out": pa.bool_(), "columns": pa.string()})  # both as JSON
TEXTS = pa.schema(
    {
        "text": pa.string(),
        "prompt": pa.string(),
        "response": pa.string(),
        "input_ids": IDS,
        "prompt_length": pa.int32(),
        "truncated": pa.bool_(),
        "opening_id": pa.int64(),
        "held_out": pa.bool_(),
        "reward": pa.float64(),
    }
)
REWARDS = TEXTS.remove(TEXTS.get_field_index("reward")).append(pa.field("rewards", pa.list_(pa.float64())))


class TableWriter:
    """Writes rows in batches, so that memory does not grow with the table."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self.writer, self.count = pq.ParquetWriter(path, schema), 0
        self.waiting: list[dict[str, Any]] = []

    def add(self, **row: Any) -> None:
        self.waiting.append(row)
        self.count += 1
        if len(self.waiting) == 2048:
            self._flush()

    def _flush(self) -> None:
        self.writer.write_table(pa.Table.from_pylist(self.waiting, self.writer.schema))
        self.waiting = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.waiting:
            self._flush()
        self.writer.close()


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    for batch in pq.ParquetFile(path, pre_buffer=False).iter_batches(1024, use_threads=False):
        yield from batch.to_pylist()


class Records(Sequence[T], Generic[T]):
    """A table's rows, turned into Python records only when they are asked for."""

    def __init__(self, table: pa.Table, record: Callable[..., T]) -> None:
        self.table, self.record = table, record

    def __len__(self) -> int:
        return self.table.num_rows

    def __getitem__(self, row: Any) -> Any:
        return self.record(**{name: self.table[name][row].as_py() for name in self.table.column_names})

    def map(self, record: Callable[..., Any]) -> "Records[Any]":
        """Return the same rows as other records. `record` gets the columns that its parameters name."""
        return Records(self.table.select(list(inspect.signature(record).parameters)), record)

    def column(self, name: str) -> list[Any]:
        return self.table[name].to_pylist()

    def take(self, rows: Sequence[int]) -> "Records[T]":
        return Records(self.table.take(pa.array(rows, pa.int64())), self.record)


class Prompts(NamedTuple):
    tuning: Sequence[Prompt]
    evaluation: Sequence[Prompt]
    held_out: bool  # false if there were too few, so that the two are the same

    @classmethod
    def read(cls, folder: Path) -> Self:
        table = pq.read_table(folder / "prompts.parquet")

        def side(held_out: bool) -> Sequence[Prompt]:
            rows = table.filter(pc.equal(table["held_out"], held_out))
            return Records(
                rows, lambda prompt, ids, held_out, columns: Prompt(json.loads(prompt), ids, json.loads(columns))
            )

        tuning, evaluation = side(False), side(True)
        return cls(tuning or evaluation, evaluation or tuning, bool(tuning and evaluation))


class Split(NamedTuple):
    """The rows of train.parquet and validation.parquet. If either is empty, the other stands in for it."""

    train: Records[Any]
    validation: Records[Any]
    held_out: bool

    @classmethod
    def read(cls, folder: Path) -> Self:
        train = Records[Any](pq.read_table(folder / "train.parquet"), dict)
        validation = Records[Any](pq.read_table(folder / "validation.parquet"), dict)
        return cls(train or validation, validation or train, bool(train and validation))
