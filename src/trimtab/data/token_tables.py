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
from trimtab.data.split import is_for_gate, set_aside

T = TypeVar("T")

IDS, MASK = pa.list_(pa.int32()), pa.list_(pa.bool_())
KEY = {"prompt_id": pa.int64(), "source": pa.string()}  # the row's `split_key`, and its source's name
COMPARISONS = pa.schema(
    {
        "shared": IDS,
        "tails": pa.list_(IDS),
        "best": IDS,
        "common": pa.int32(),
        "trained": pa.list_(MASK),
        "aliases": pa.list_(pa.int64()),
    }
    | KEY
)
DEMONSTRATIONS = pa.schema({"ids": IDS, "trained": MASK} | KEY)
# The prompt and its columns are JSON.
PROMPTS = pa.schema({"prompt": pa.string(), "ids": IDS, "held_out": pa.bool_(), "columns": pa.string()} | KEY)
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

    def add(self, copies: int = 1, **row: Any) -> None:
        self.waiting += [row] * copies
        self.count += copies
        if len(self.waiting) >= 2048:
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

    def token_ids(self) -> set[int]:
        columns = (self.table[name] for name in ("ids", "shared", "tails") if name in self.table.column_names)
        return {id_ for column in columns for id_ in pc.list_flatten(column, recursive=True).unique().to_pylist()}

    def take(self, rows: Sequence[int]) -> "Records[T]":
        return Records(self.table.take(pa.array(rows, pa.int64())), self.record)

    def divided(self, is_first: Callable[[int], bool]) -> tuple["Records[T]", "Records[T]"]:
        """Return the rows whose conversation passes the test, and the others."""
        passes = pa.array(map(is_first, self.column("prompt_id")), pa.bool_())
        first, others = (Records(self.table.filter(rows), self.record) for rows in (passes, pc.invert(passes)))
        return first, others

    def with_checks_apart(self) -> tuple["Records[T]", "Records[T]"]:
        return self.divided(set_aside(self.column("prompt_id")).__contains__)

    def conversations(self) -> set[int]:
        """Return the ids that a model records, if it is tuned on these rows."""
        aliases = pc.list_flatten(self.table["aliases"]).to_pylist() if "aliases" in self.table.column_names else []
        return {*self.column("prompt_id"), *aliases}


class Prompts(NamedTuple):
    """If there are too few to hold any out or to set any aside, the tuning prompts stand in. The gate's never do."""

    tuning: Records[Prompt]
    check: Records[Prompt]
    evaluation: Records[Prompt]
    gate: Records[Prompt]
    held_out: bool  # whether `evaluation` is

    @classmethod
    def read(cls, folder: Path) -> Self:
        def record(prompt: str, ids: list[int], columns: str, source: str = "", **_: object) -> Prompt:
            return Prompt(json.loads(prompt), ids, json.loads(columns), source)

        every = Records(pq.read_table(folder / "prompts.parquet"), record)
        own, held = (Records(every.table.filter(pc.field("held_out") == side), record) for side in (False, True))
        own, held = (own, held) if own else (held, own)
        (check, tuning), (gate, evaluation) = own.with_checks_apart(), held.divided(is_for_gate)
        return cls(tuning, check or tuning, evaluation or tuning, gate, bool(evaluation))

    @property
    def set_aside(self) -> set[int]:
        return self.check.conversations() - self.tuning.conversations()


class Split(NamedTuple):
    """The rows of train.parquet and validation.parquet."""

    train: Records[Any]
    check: Records[Any]  # it may be empty
    validation: Records[Any]
    held_out: bool  # false if the training rows stand in for `validation`

    @classmethod
    def read(cls, folder: Path, for_checks: bool = False, is_nightly: bool = False) -> Self:
        """Rows are set aside `for_checks`, and also where `data.validation` has none of this role.

        If all are held out, they are trained on, unless the run `is_nightly`, and so may rightly have none.
        """
        own, held = (Records[Any](pq.read_table(folder / f"{name}.parquet"), dict) for name in ("train", "validation"))
        own, held = (own, held) if own or is_nightly else (held, own)
        check, train = own.with_checks_apart()
        if (held and not for_checks) or _labels(train) != _labels(own):
            check, train = own.take([]), own
        return cls(train, check, held or check or train, bool(held or check))

    def conversations(self) -> set[int]:
        """Return what a model records of the rows that it was tuned on, or that chose its checkpoint."""
        return self.train.conversations() | self.check.conversations()


def _labels(rows: Records[Any]) -> set[bool]:
    """Return whether feedback has good rows, bad rows or both. Training needs both."""
    return set(map(bool, rows.column("best"))) if "best" in rows.table.column_names else set()
