"""Rows that trimtab has prepared itself: those that a user's `transform` returned, and those made from traces.

They are kept as JSON Lines, so that a row is prepared once however often it is read.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path

from trimtab.data.rows import Row
from trimtab.errors import InputError
from trimtab.user_code import UserCode
from trimtab.worker import Fault, Worker

BY_TRANSFORM = "being dropped by the transform"
ROWS_A_CALL, SECONDS_A_CALL = 64, 600


def as_line(row: Row) -> str:
    values = {each.name: value for each in fields(row) if (value := getattr(row, each.name)) != each.default}
    return json.dumps(values, default=str) + "\n"  # Parquet's dates and decimals become text


def prepared_rows(path: Path) -> Iterator[Row]:
    with path.open() as file:
        yield from (Row(**json.loads(line)) for line in file)


class Transform:
    """A user's `f(row) -> row or None`, in a worker."""

    def __init__(self, code: UserCode) -> None:
        self.code, self.worker = code, Worker()

    def __call__(self, rows: Iterable[Row]) -> Iterator[Row]:
        remaining = iter(rows)
        while batch := list(islice(remaining, ROWS_A_CALL)):
            try:
                yield from self.worker.call(_transformed, self.code, batch, timeout=SECONDS_A_CALL)
            except Fault as fault:
                place = f"{batch[0].where}, or a row soon after it"
                raise InputError(f"{place}: the transform {self.code.source} {fault.what}.{fault.lines}") from None


def _transformed(code: UserCode, rows: list[Row]) -> list[Row]:
    function = code.load()

    def transformed(row: Row) -> Row:
        if row.left_out or row.unreadable:
            return row
        try:
            cells = function(row.cells)
        except Exception as error:
            fault = Fault.of(error)
            raise row.error(f"the transform {code.source} {fault.what}. Mend it.{fault.lines}") from None
        if not isinstance(cells, dict | None):
            raise row.error(f"the transform {code.source} returned a {type(cells).__name__}. Return a dict or None.")
        return Row(row.where, {}, left_out=BY_TRANSFORM) if cells is None else replace(row, cells=cells)

    return list(map(transformed, rows))
