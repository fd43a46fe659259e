"""Raw scores by text, kept in shards as they are computed, so that no text is scored twice."""

import logging
import sqlite3
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from trimtab.store.artifacts import Store
from trimtab.store.hashing import file_digest
from trimtab.versions import FORMAT

log = logging.getLogger(__name__)

T = TypeVar("T")


class ScoreCache:
    """`key` covers all that changes a text's raw scores. The index is on disk, so memory does not grow."""

    def __init__(self, store: Store, key: str, scratch: Path, salts: Iterable[str | None] = ()) -> None:
        """`salts` are those of forced stages. Each empties the cache once, since the scorer may have changed unseen."""
        self.storage, self.folder = store.storage, f"{store.root}/scores/v{FORMAT}/{key}"
        for salt in filter(None, salts):
            if self.storage.read(seen := f"{store.root}/forced/{salt}-{key}") is None:
                self.storage.delete(self.folder)
                self.storage.write(seen, b"")
        self.spare = scratch / "shard.parquet"
        self.index = sqlite3.connect("")  # a temporary file
        self.index.execute("CREATE TABLE scores (id TEXT PRIMARY KEY, scores BLOB)")
        for uri in self.storage.files(self.folder):
            path = self.storage.fetch(uri, self.spare)
            if file_digest(path) == Path(uri).stem:
                with closing(pq.ParquetFile(path)) as shard:
                    self._remember(dict(zip(*shard.read().to_pydict().values(), strict=True)))
            else:
                log.warning("%s is damaged, so its texts are scored again.", uri)
                self.storage.delete(uri)

    def get(
        self, items: dict[str, T], compute: Callable[[list[T]], Sequence[list[float]]]
    ) -> tuple[dict[str, list[float]], int]:
        """The scores of all the items by id, and how many had to be computed. Those become one shard."""
        known = {}
        for name in items:
            if row := self.index.execute("SELECT scores FROM scores WHERE id = ?", (name,)).fetchone():
                known[name] = array("d", row[0]).tolist()
        if not (new := [name for name in items if name not in known]):
            return known, 0
        fresh = dict(zip(new, compute([items[name] for name in new]), strict=True))
        pq.write_table(pa.table({"id": new, "scores": list(fresh.values())}), self.spare)
        self.storage.upload(self.spare, f"{self.folder}/{file_digest(self.spare)}.parquet")
        self._remember(fresh)
        return known | fresh, len(new)

    def _remember(self, scores: dict[str, list[float]]) -> None:
        rows = [(name, array("d", values).tobytes()) for name, values in scores.items()]
        with self.index:
            self.index.executemany("INSERT OR IGNORE INTO scores VALUES (?, ?)", rows)
