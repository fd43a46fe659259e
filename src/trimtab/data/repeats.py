"""Find comparisons that repeat or contradict an earlier one."""

import sqlite3

from trimtab.data.records import Preference
from trimtab.store.hashing import digest


class Repeats:
    def __init__(self) -> None:
        self.seen = sqlite3.connect("")  # a temporary file, so that memory does not grow with the data
        self.seen.execute("CREATE TABLE seen (question TEXT PRIMARY KEY, answer TEXT) WITHOUT ROWID")

    def note(self, preference: Preference) -> str | None:
        """`duplicates` or `contradictions`, if the same responses to the same prompt came before."""
        graded = sorted(zip(map(str, preference.responses), preference.grades, strict=True))
        question = digest([preference.prompt, [response for response, _ in graded]])[:16]
        answer = str([grade == max(preference.grades) and (len(graded) > 1 or grade > 0) for _, grade in graded])
        if earlier := self.seen.execute("SELECT answer FROM seen WHERE question = ?", (question,)).fetchone():
            return "duplicates" if earlier[0] == answer else "contradictions"
        self.seen.execute("INSERT INTO seen VALUES (?, ?)", (question, answer))
        return None
