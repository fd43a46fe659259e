"""Find comparisons that repeat or contradict an earlier one."""

import sqlite3
from collections.abc import Sequence

from trimtab.data.records import Preference
from trimtab.store.hashing import digest


class Repeats:
    def __init__(self) -> None:
        self.seen = sqlite3.connect("")  # a temporary file, so that memory does not grow with the data
        self.seen.execute("CREATE TABLE seen (question TEXT PRIMARY KEY, answer TEXT) WITHOUT ROWID")

    def note(self, preference: Preference) -> str | None:
        """`duplicates` or `contradictions`, if the same responses to the same prompt came before."""
        graded: Sequence[tuple[str, float]] = sorted(zip(preference.responses, preference.grades, strict=True))
        question = digest([preference.prompt, [response for response, _ in graded]])[:16]
        answer = str([grade == max(preference.grades) for _, grade in graded])
        if earlier := self.seen.execute("SELECT answer FROM seen WHERE question = ?", (question,)).fetchone():
            return "duplicates" if earlier[0] == answer else "contradictions"
        self.seen.execute("INSERT INTO seen VALUES (?, ?)", (question, answer))
        return None
