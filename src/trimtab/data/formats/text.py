"""Text files, plain or gzipped, line by line."""

import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from trimtab.data.rows import MAX_ROW_CHARACTERS, Row, check_expansion, too_long


def is_gzipped(name: str) -> bool:
    return name.lower().endswith(".gz")


def check_gzip(name: str, path: Path) -> None:
    """Unpack the file once, which is quick, so that a damaged or endless one is refused before any row is used."""
    with path.open("rb") as packed, gzip.open(packed) as file:
        while file.read(2**20):
            check_expansion(name, packed.tell(), file.tell())


def open_text(name: str, path: Path) -> IO[str]:
    return gzip.open(path, "rt", encoding="utf-8-sig") if is_gzipped(name) else path.open(encoding="utf-8-sig")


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
