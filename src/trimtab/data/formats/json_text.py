"""JSON Lines, and JSON arrays. Both are commonly called .json."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from trimtab.data.formats.text import numbered_lines, open_text
from trimtab.data.rows import MAX_DEPTH, MAX_ROW_CHARACTERS, Row, too_long
from trimtab.errors import InputError

_SPACE = re.compile(r"[ \t\r\n]*")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, the limit. Flatten it"


def json_rows(name: str, path: Path) -> Iterator[Row]:
    with open_text(name, path) as file:
        array = _Array(name, file)
        yield from array.rows() if array.take("[") else _line_rows(name, path)


def decode(text: str, start: int = 0) -> tuple[Any, int]:
    """Return the JSON value at `start`, and where it ends. Any fault is a ValueError."""
    try:
        value, end = _DECODER.raw_decode(text, _after_space(text, start))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
        _check_depth(value)
    return value, end


def loads(text: str) -> Any:
    value, end = decode(text)
    if text[end:].strip():
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def _line_rows(name: str, path: Path) -> Iterator[Row]:
    for number, line in numbered_lines(name, path):
        if line.strip():
            try:
                yield _row(f"{name}, line {number}", loads(line.rstrip()))
            except json.JSONDecodeError as error:
                raise _invalid(name, number, f"{error.msg}, column {error.colno}") from error
            except ValueError as error:
                raise InputError(f"{name}, line {number}: {error}.") from error


class _Array:
    """Reads an array one row at a time, through a window that always has room for the longest row."""

    def __init__(self, name: str, file: IO[str]) -> None:
        self.name, self.file = name, file
        self.window, self.at, self.lines_before, self.has_more = "", 0, 0, True

    def rows(self) -> Iterator[Row]:
        for number in () if self.take("]") else count(1):
            yield self._row(f"{self.name}, row {number}")
            if self.take("]"):
                break
            if not self.take(","):
                raise _invalid(self.name, self._line(self.at), "Expecting ',' or ']'")
        self._advance()
        if self.at < len(self.window):
            raise _invalid(self.name, self._line(self.at), "Extra data")

    def take(self, mark: str) -> bool:
        """Pass over the mark, if it comes next."""
        self._advance()
        is_next = self.window.startswith(mark, self.at)
        self.at += is_next
        return is_next

    def _row(self, where: str) -> Row:
        self._advance()
        start = self.at
        try:
            value, self.at = decode(self.window, start)
        except json.JSONDecodeError as error:
            is_open = self.has_more and error.msg.startswith("Unterminated")
            if is_open or error.pos - start > MAX_ROW_CHARACTERS:
                raise too_long(where, "Shorten it.") from error
            raise _invalid(self.name, self._line(error.pos), error.msg) from error
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from error
        if self.at - start > MAX_ROW_CHARACTERS:
            raise too_long(where, "Shorten it.")
        return _row(where, value)

    def _advance(self) -> None:
        """Pass over white space, and refill the window."""
        self.at = _after_space(self.window, self.at)
        while self.has_more and len(self.window) - self.at <= MAX_ROW_CHARACTERS:
            self.lines_before += self.window.count("\n", 0, self.at)
            more = self.file.read(MAX_ROW_CHARACTERS)
            self.window, self.has_more = self.window[self.at :] + more, bool(more)
            self.at = _after_space(self.window, 0)

    def _line(self, place: int) -> int:
        return self.lines_before + self.window.count("\n", 0, place) + 1


def _row(where: str, value: Any) -> Row:
    return Row(where, {"text": value} if isinstance(value, str) else value)


def _invalid(name: str, line: int, fault: str) -> InputError:
    return InputError(
        f"{name}, line {line}: not valid JSON ({fault}). "
        "The file must be one array of rows, or have one row on each line."
    )


def _after_space(text: str, start: int) -> int:
    return match.end() if (match := _SPACE.match(text, start)) else start


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [child for children in inner for child in children if isinstance(child, dict | list)]
    if level:
        raise ValueError(_TOO_DEEP)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(twice, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {twice[:40]!r} twice. Keep one")
    return found


def _integer(digits: str) -> int:
    if len(digits) > 4300:  # Python's own limit
        raise ValueError("it holds a number of more than 4,300 digits, the limit. Put it in quotes")
    return int(digits)


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_int=_integer)
