"""Record which files and layouts were read, and what became of every column."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from trimtab.data.pins import held_out_splits
from trimtab.data.rows import MAX_COLUMNS, Row, plain_name

log = logging.getLogger(__name__)

_PROMPT_WORDS = re.compile(
    r"(?<![a-z])(system|context|history|instruction|input|prompt|question|query|problem|passage|paragraph|document"
    r"|article|background|persona|preamble|scenario|premise|prefix|message|conversation|dialog|dialogue|post|title"
    r"|choices|options|^text$)s?(text|prompt|message)?(?![a-z])"
)
_METADATA = re.compile(r"(ids?|idx|index|type|kind|source|name|hash|url|date|lang|language|category|metadata|key)$")


@dataclass
class Survey:
    files: Sequence[str]
    otherwise: str = "not used"  # what becomes of a column that has no role
    warns: bool = True  # false if the config says that no column is context
    layouts: Counter[str] = field(default_factory=Counter)
    roles: dict[str, str | None] = field(default_factory=dict)  # by column
    spellings: dict[str, str] = field(default_factory=dict)  # each column's name as the file has it
    suspects: dict[str, str] = field(default_factory=dict)  # where each prompt-like column first held unread text

    def note(self, row: Row) -> None:
        self.layouts[row.layout] += 1
        if len(self.roles) < MAX_COLUMNS and not row.plain.keys() <= self.roles.keys():
            self.spellings = {plain_name(name): name for name in row.cells} | self.spellings
            columns = (name for name, cell in row.plain.items() if cell != [] or "." not in name)
            self.roles |= {name: self.roles.get(name) for name in columns}
        self.roles |= {name: role for name, role in row.uses.items() if name in self.roles}
        for name in (row.plain.keys() - row.uses.keys() - self.suspects.keys()) if self.warns else ():
            if name in self.roles and _is_prompt_like(name) and _adds_text(row, name):
                self.suspects[name] = row.where

    def close(self, key: str) -> dict[str, Any]:
        """Give the warnings, and return the report. `key` is the config key that names the data."""
        for name in filter(self.suspects.__contains__, self.roles):
            log.warning(
                "%s: the column %s looks like part of the prompt, but the model does not read it (first at %s). "
                "To add it, set data.columns: {context: %s}, or give it the role prompt, system or history. "
                "If it is no such part, set data.columns: {context: null}.",
                *(key, self.spellings.get(name, name), self.suspects[name], self.spellings.get(name, name)),
            )
        if pooled := held_out_splits({name: f"/{PurePosixPath(name).name.lower()}" for name in self.files}):
            log.warning("%s: %s looks like a test split, but the pattern matches it, so it is read.", key, pooled[0])
        holders = {name.partition(".")[0] for name in self.roles if "." in name}
        columns = {
            self.spellings.get(name, name): role or self.otherwise
            for name, role in self.roles.items()
            if role or name not in holders
        }
        layout = "; ".join(name for name, _ in self.layouts.most_common())
        return {"files": list(self.files), "layout": layout, "columns": columns}


def reading_lines(report: dict[str, Any]) -> Iterator[str]:
    """Say in words how the data of one report was read."""
    if "layout" in report:
        files = report["files"]
        yield f"files: {', '.join(files[:20])}{f', and {len(files) - 20} more' if files[20:] else ''}"
        yield f"layout: {report['layout']}"
        by_fate: dict[str, list[str]] = {}
        for column, fate in report["columns"].items():
            by_fate.setdefault(fate, []).append(column)
        yield "columns: " + "; ".join(f"{', '.join(columns)} -> {fate}" for fate, columns in by_fate.items())
    if removed := report.get("removed"):
        yield f"reasoning that the model does not read, for example: {removed[:300]!r}"


@lru_cache(MAX_COLUMNS)
def _is_prompt_like(name: str) -> bool:
    own = name.rpartition(".")[2]
    return bool(_PROMPT_WORDS.search(own)) and not _METADATA.fullmatch(re.split(r"[^a-z]+", own)[-1])


def _adds_text(row: Row, name: str) -> bool:
    """Return whether a column holds words that no column in use holds too."""
    if any(other.startswith(f"{name}.") for other in row.uses):
        return False
    used = [text for column in row.uses for text in _texts(row.plain.get(column))]
    own, whole = list(islice(_texts(row.plain[name]), 100)), "\n".join(used)
    if name == "text" and used and all(used[0] in text for text in own):  # a ready-made copy of the row, as in Alpaca
        return False
    return any(text not in whole and re.search(r"[^\W\d]", text) for text in own)


def _texts(cell: Any) -> Iterator[str]:
    if isinstance(cell, str):
        yield cell.strip()
    elif isinstance(cell, list):
        yield from (text for each in cell for text in _texts(each))
    elif isinstance(cell, dict):
        yield from (text for key, each in cell.items() if key not in ("role", "from", "type") for text in _texts(each))
