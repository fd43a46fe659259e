"""Freeze an experiment's traces as rows, so that every stage of a run reads the same ones, and its keys are honest.

STORE/traces/KEY/ATTEMPT/rows.jsonl   a snapshot, which is an artifact. Its rows have been through the transform
                         index.jsonl  each row's hour, trace and assessment
STORE/latest/QUERY.json               the last snapshot, and when each of its hours was listed

The next snapshot lists only the hours whose counts have changed, and fetches only the traces that have. Two changes
in one hour can leave its counts as they were, so some other hours are listed too, in turn.
"""

import json
import logging
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.config.sources import Source
from trimtab.data.messages import read_messages
from trimtab.data.pins import Pin
from trimtab.data.prepared import Transform, as_line
from trimtab.data.rows import Row
from trimtab.data.split import split_key
from trimtab.data.traces import INCOMPLETE, Rating, rating_of, request_of, row_of
from trimtab.errors import InputError
from trimtab.store.artifacts import Manifest, Store
from trimtab.store.hashing import digest, file_digest
from trimtab.tracking.production import SESSION, Hour, Production

log = logging.getLogger(__name__)

SNAPSHOTS, ROWS, INDEX = "traces", "rows.jsonl", "index.jsonl"
VERSION = 1  # raise it when the same trace would give another row
FEWEST_RELISTED, RUNS_A_ROUND = 2000, 30  # traces in each run; runs until every hour has had its turn


class Entry(NamedTuple):
    hour: int
    trace: str
    mark: str | None  # of its assessment. None if the trace must be fetched again
    line: str


class Snapshot:
    def __init__(self, role: str, source: Source, production: Production, transform: Transform | None) -> None:
        self.role, self.source, self.production, self.transform = role, source, production, transform
        self.earlier = sqlite3.connect("")  # on disk, so that memory does not grow with the traces
        self.earlier.executescript(
            "CREATE TABLE entries (hour, trace PRIMARY KEY, mark, line); CREATE INDEX hours ON entries (hour)"
        )
        self.fetched = 0

    def take(self, store: Store, scratch: Path, transform_digest: str | None) -> Pin:
        source, production = self.source, self.production
        query = [VERSION, production.id, production.created, self.role, source.assessment, source.expectation]
        latest = f"latest/{digest([query, transform_digest])[:32]}.json"
        listed = self._recall(store, store.read(latest), scratch)
        hours = production.hours()
        due = _due(hours, listed)
        listed = {hour: (hours[hour].mark, time.time()) if hour in due else listed[hour] for hour in hours}

        folder, count = Path(tempfile.mkdtemp(dir=scratch)), 0
        with (folder / ROWS).open("w") as rows, (folder / INDEX).open("w") as index:
            for hour in sorted(hours):
                for entry in self._listed(hour) if hour in due else self._earlier("hour", hour):
                    rows.write(entry.line)
                    index.write(json.dumps(entry[:3]) + "\n")
                    count += 1
                    if not entry.mark:
                        listed[hour] = None, 0
        log.log(
            logging.INFO if count else logging.WARNING,
            "%s has %d traces for data.%s. %d were fetched.",
            source.traces,
            count,
            self.role,
            self.fetched,
        )

        sha = file_digest(folder / ROWS)
        key, metrics = digest([sha, file_digest(folder / INDEX)])[:32], {"traces": count}
        artifact = store.find(SNAPSHOTS, key) or store.publish(folder, Manifest(SNAPSHOTS, key, metrics=metrics))
        store.write(latest, {"key": key, "hours": listed})
        return Pin(sha, {f"{artifact.uri}/{ROWS}": sha})

    def _recall(self, store: Store, latest: Mapping[str, Any], scratch: Path) -> dict[int, tuple[str | None, float]]:
        """Load the last snapshot, unless it has been cleaned away. Return each hour's mark, and when it was listed."""
        if not (artifact := latest and store.find(SNAPSHOTS, latest["key"])):
            return {}
        folder = artifact.fetch(scratch)
        with (folder / INDEX).open() as index, (folder / ROWS).open() as rows:
            entries = ((*json.loads(place), line) for place, line in zip(index, rows, strict=True))
            self.earlier.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?)", entries)
        return {int(hour): (mark, when) for hour, (mark, when) in latest["hours"].items()}

    def _earlier(self, column: str, value: object) -> Iterator[Entry]:
        query = f"SELECT * FROM entries WHERE {column} = ? ORDER BY rowid"
        return map(Entry._make, self.earlier.execute(query, [value]))

    def _listed(self, hour: int) -> Iterator[Entry]:
        for page in self.production.pages(hour):
            ratings = {info.trace_id: rating for info in page if (rating := rating_of(info, self.source))}
            marks = {info.trace_id: digest([ratings.get(info.trace_id), info.state])[:16] for info in page}
            entries = {id_: old for id_ in ratings for old in self._earlier("trace", id_) if old.mark == marks[id_]}
            changed = [id_ for id_ in ratings if id_ not in entries]
            traces = self.production.whole(changed)
            self.fetched += len(traces)
            rows = [self._row(id_, traces.get(id_), ratings[id_]) for id_ in changed]
            for id_, row in zip(changed, self.transform(rows) if self.transform else rows, strict=True):
                entries[id_] = Entry(hour, id_, marks[id_] if id_ in traces else None, as_line(row))
            yield from (entries[id_]._replace(hour=hour) for id_ in ratings)

    def _row(self, id_: str, trace: Any, rating: Rating) -> Row:
        where = f"{self.source.traces}, trace {id_}"
        if rating.doubt or not trace:
            return Row(where, {}, left_out=rating.doubt or INCOMPLETE)
        row = row_of(trace, rating, self.role, self.source, where)
        if row.cells and (session := trace.info.trace_metadata.get(SESSION)):
            row.session_key = self._session_key(session, row)
        return row

    def _session_key(self, session: str, row: Row) -> int | None:
        """An application may send only the last turns, so the session's first request decides a row's side."""
        request = (first := self.production.first_of(session)) and request_of(first)
        if request == row.cells["prompt"]:
            return None
        opening = Row(row.where, row.cells | {"prompt": request})
        if request and self.transform:  # as it is for the row of that request itself
            [opening] = self.transform([opening])
        turns = opening.cells.get("prompt")
        with suppress(InputError):
            if turns and isinstance(turns, str | list):
                return split_key(turns if isinstance(turns, str) else read_messages(opening, turns))
        return split_key(session)


def _due(hours: Mapping[int, Hour], listed: Mapping[int, tuple[str | None, float]]) -> set[int]:
    """Return the hours to list: those that have changed, and those of the others that have waited longest."""
    same = [hour for hour, now in hours.items() if now.mark and hour in listed and listed[hour][0] == now.mark]
    same.sort(key=lambda hour: listed[hour][1])
    budget = max(FEWEST_RELISTED, sum(hour.traces for hour in hours.values()) / RUNS_A_ROUND)
    before = accumulate((hours[hour].traces for hour in same), initial=0)
    return hours.keys() - {hour for hour, count in zip(same, before, strict=False) if count >= budget}
