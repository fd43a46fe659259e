"""A row of a data file, with its place for error messages, and the limits on rows. docs/data.md states them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trimtab.errors import InputError

MAX_ROW_CHARACTERS = 2**22
MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # in Parquet and Arrow files
MAX_LITERAL_CHARACTERS = 2**18  # Python's parser takes a kilobyte for each value
MAX_DEPTH = 100
MAX_COLUMNS = 1000
MAX_RESPONSES = 1024
MAX_TURNS = 1024
MAX_SHEET_ROWS = 2**20  # Excel's own limit
MAX_WORKBOOK_BYTES = 2**28
MAX_EXPANSION = 100
HEADER_LINES = 20


@dataclass
class Row:
    where: str
    cells: dict[str, Any]
    separator: str | None = None  # of a CSV file's cells; empty for a workbook, and None for any other format
    is_first: bool = False  # below a header
    tree: str = ""  # the layout of the tree of messages that it was made from, if any
    left_out: str | None = None  # why a transform or the reader of traces has left it out
    unreadable: str | None = None  # why no row could be made of its trace
    is_traced: bool = False
    session_key: int | None = None  # the split key of its session's first request, if its prompt lacks that

    def __post_init__(self) -> None:
        if not isinstance(self.cells, dict):
            raise self.error('a row must be an object, such as {"prompt": "..."}.')
        self.plain = {plain_name(name): cell for name, cell in self.cells.items()}
        self.has_twins = len(self.plain) < len(self.cells)  # names that differ only in case or spacing
        self.layout = ""
        self.uses: dict[str, str] = {}  # the role that each column played, by its plain name
        self.remarks: list[str] = []
        self.unread: set[str] = set()  # the fields of its messages that nothing reads
        self.unrendered: set[str] = set()  # those that the chat template leaves out
        self.field_names: dict[str, str] = {}  # what the file calls a field of a message
        self.flaw: str | None = None  # why it cannot be learned from

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")


def plain_name(column: str) -> str:
    return "_".join(column.lower().split())


@contextmanager
def blaming(row: Row) -> Iterator[None]:
    """Add the row's place to any InputError."""
    try:
        yield
    except InputError as error:
        raise row.error(str(error)) from error


def check_expansion(name: str, packed: int, unpacked: int, free: int = 2**25) -> None:
    """Refuse a compressed file that stands for a far larger one. Up to `free` bytes, any ratio will do."""
    if unpacked > max(free, MAX_EXPANSION * packed):
        raise InputError(
            f"{name} unpacks to more than {MAX_EXPANSION} times its size, the limit for a compressed file. "
            "If it is real data, save it as plain JSON Lines or CSV."
        )


def too_long(where: str, remedy: str) -> InputError:
    return InputError(f"{where} is past the limit of {MAX_ROW_CHARACTERS:,} characters. {remedy}")
