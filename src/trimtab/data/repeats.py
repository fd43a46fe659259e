"""Remember what has been read, in a temporary file, so that memory does not grow with the data."""

import pickle
import sqlite3
from collections.abc import Iterator
from typing import Any

from trimtab.store.hashing import short_id


def _scratch(schema: str) -> sqlite3.Connection:
    file = sqlite3.connect("")
    file.executescript(f"PRAGMA journal_mode = OFF; {schema}")
    return file


class Seen:
    """A set of 63-bit ids, each with the value that it was first added with."""

    def __init__(self) -> None:
        self.file = _scratch("CREATE TABLE seen (id INTEGER PRIMARY KEY, value INTEGER)")

    def add(self, id_: int, value: int = 0) -> bool:
        """Return whether the id is new."""
        return self.file.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (id_, value)).rowcount == 1

    def count(self, id_: int) -> int:
        """Add the id, and return how often it had been counted before."""
        before = self.get(id_) or 0
        self.file.execute("INSERT OR REPLACE INTO seen VALUES (?, ?)", (id_, before + 1))
        return before

    def get(self, id_: int) -> int | None:
        found = self.file.execute("SELECT value FROM seen WHERE id = ?", (id_,)).fetchone()
        return found[0] if found else None

    def __contains__(self, id_: int) -> bool:
        return self.get(id_) is not None


class Repeats:
    """Finds comparisons that repeat or contradict an earlier one."""

    def __init__(self) -> None:
        self.seen = Seen()

    def note(self, prompt: Any, responses: list[str], grades: list[float]) -> str | None:
        """Return `duplicates` or `contradictions`, if the same responses to the same prompt came before."""
        graded, top = sorted(zip(responses, grades, strict=True)), max(grades)
        question = short_id([prompt, [response for response, _ in graded]])
        answer = hash(tuple(grade == top and (len(graded) > 1 or grade > 0) for _, grade in graded))
        if self.seen.add(question, answer):
            return None
        return "duplicates" if self.seen.get(question) == answer else "contradictions"


class Groups:
    """Gathers entries under their keys. Groups and their entries keep the order in which they came."""

    def __init__(self) -> None:
        self.file = _scratch("CREATE TABLE entries (key INTEGER, entry BLOB); CREATE INDEX keys ON entries (key)")

    def add(self, key: Any, entry: Any) -> None:
        self.file.execute("INSERT INTO entries VALUES (?, ?)", (short_id(key), pickle.dumps(entry)))

    def each(self, limit: int) -> Iterator[list[Any]]:
        """Yield the first `limit` entries of each group."""
        query = "SELECT entry FROM entries WHERE key = ? ORDER BY rowid LIMIT ?"
        for (key,) in self.file.execute("SELECT key FROM entries GROUP BY key ORDER BY min(rowid)"):
            yield [pickle.loads(entry) for (entry,) in self.file.execute(query, (key, limit))]
