"""The limits on data. docs/data.md states them."""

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


def check_expansion(name: str, packed: int, unpacked: int, free: int = 2**25) -> None:
    """Refuse a compressed file that stands for a far larger one. Up to `free` bytes, any ratio will do."""
    if unpacked > max(free, MAX_EXPANSION * packed):
        raise InputError(
            f"{name} unpacks to more than {MAX_EXPANSION} times its size, the limit for a compressed file. "
            "If it is real data, save it as plain JSON Lines or CSV."
        )


def too_long(where: str, remedy: str) -> InputError:
    return InputError(f"{where} is past the limit of {MAX_ROW_CHARACTERS:,} characters. {remedy}")
