"""Text files, plain or compressed, line by line."""

import lzma
import re
import zlib
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import IO

from trimtab.config.suffixes import COMPRESSIONS
from trimtab.data.rows import MAX_ROW_CHARACTERS, Row, check_expansion, too_long
from trimtab.errors import InputError


def compression_of(name: str) -> ModuleType | None:
    module = COMPRESSIONS.get(Path(name.lower()).suffix)
    return import_module(module) if module else None


def check_compressed(name: str, path: Path, compression: ModuleType) -> None:
    """Unpack the file once, so that a damaged or endless one is refused before any row is used."""
    with path.open("rb") as packed, compression.open(packed) as file:
        try:
            while file.read(2**20):
                check_expansion(name, packed.tell(), file.tell())
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{name} is damaged, cut short, or not what its name says: {error}") from error


def open_text(name: str, path: Path) -> IO[str]:
    compression = compression_of(name)
    return compression.open(path, "rt", encoding="utf-8-sig") if compression else path.open(encoding="utf-8-sig")


def numbered_lines(name: str, path: Path) -> Iterator[tuple[int, str]]:
    with open_text(name, path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_long(f"{name}, line {number}", "Put one row on each line.")
            yield number, line


def text_rows(name: str, path: Path) -> Iterator[Row]:
    """Yield one text a line. If every line ends in a tab and a number, those are the texts' rewards."""
    filled = (line.rstrip() for _, line in numbered_lines(name, path) if line.strip())
    is_labelled = all(re.search(r"\t-?\d+(\.\d+)?$", line) for line in filled)
    for number, line in numbered_lines(name, path):
        if line := line.strip():
            text, _, reward = line.rpartition("\t")
            cells = {"text": text.strip(), "reward": reward} if is_labelled else {"text": line}
            yield Row(f"{name}, line {number}", cells)
