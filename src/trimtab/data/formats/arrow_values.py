"""Turn Arrow's values back into the JSON that they were made from.

A struct has one set of fields for all rows, and one type for each field. So it pads a tool call with the other tools'
arguments, as nulls, and widens 2 to 2.0 where another row has 2.5. A chat template would write both out. They are
undone in messages and tools only: a scorer gets other columns as Arrow holds them, as it does from verl and TRL.
"""

from collections.abc import Callable, Collection, Iterator
from datetime import date
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from trimtab.data.formats.json_text import loads
from trimtab.data.rows import plain_name

Place = tuple[str, ...]  # the names of the fields that lead to a value
Restore = Callable[[Any], Any]

_SPEAKER_FIELDS = {"role", "from"}
_TOOL_FIELDS = {"tools", "functions", "tool_calls", "function_call"}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def fractions(array: pa.Array, place: Place = ()) -> Iterator[Place]:
    """Yield the places that hold a number that is not whole. Integers in the same place were widened to fit it."""
    if isinstance(array.type, pa.StructType):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from fractions(child, (*place, field.name))
    elif isinstance(array.type, pa.MapType):
        yield from fractions(array.items, place)
    elif isinstance(array.type, _LISTS):
        yield from fractions(array.flatten(), place)
    elif pa.types.is_float64(array.type) and pc.any(pc.not_equal(array, pc.floor(array))).as_py():
        yield place


def restorer(
    kind: pa.DataType, is_widened: Callable[[Place], bool], place: Place = (), in_chat: bool = False
) -> Restore:
    """Return the function that restores a value of this type, as `to_pylist` gives it."""
    if isinstance(kind, pa.StructType):
        in_chat = in_chat or (bool(place) and _has_any(kind.names, _SPEAKER_FIELDS))
        fields = {
            name: restorer(field.type, is_widened, (*place, name), in_chat or _has_any([name], _TOOL_FIELDS))
            for name, field in zip(kind.names, kind, strict=True)
        }
        return _or_null(lambda struct: {k: fields[k](v) for k, v in struct.items() if v is not None or not in_chat})
    if isinstance(kind, pa.MapType):
        item = restorer(kind.item_type, is_widened, place, in_chat)
        return _or_null(lambda pairs: {key: item(value) for key, value in pairs})
    if isinstance(kind, _LISTS):
        entry = restorer(kind.value_type, is_widened, place, in_chat)
        return _as_it_is if entry is _as_it_is else _or_null(lambda entries: list(map(entry, entries)))
    if isinstance(kind, pa.JsonType):
        return _or_null(_content if in_chat and place[-1] == "content" else loads)
    if in_chat and pa.types.is_float64(kind) and is_widened(place):
        return _or_null(lambda number: int(number) if number.is_integer() and abs(number) <= 2**53 else number)
    return _or_null(_iso_text) if in_chat and (pa.types.is_timestamp(kind) or pa.types.is_date(kind)) else _as_it_is


def _has_any(names: Collection[str], wanted: set[str]) -> bool:
    return not wanted.isdisjoint(map(plain_name, names))


def _as_it_is(value: Any) -> Any:
    return value


def _or_null(restore: Restore) -> Restore:
    return lambda value: None if value is None else restore(value)


def _content(text: str) -> Any:
    """`datasets` does not quote a text that is valid JSON, such as 42. A message's content is a text or blocks."""
    value = loads(text)
    blocks = value if isinstance(value, list) else []
    is_blocks = bool(blocks) and all(isinstance(block, dict) and "type" in block for block in blocks)
    return value if is_blocks or isinstance(value, str) else text


def _iso_text(moment: date) -> str:
    """Arrow's JSON reader takes a text such as 2024-05-06 for a timestamp."""
    return moment.isoformat().removesuffix("T00:00:00")
