"""Move the `champion` alias only if it is still where the mover saw it.

MLflow has no conditional write, but the store has. So a change first takes the next number in a log, which only one
writer can, and the alias then follows the log's last entry. Nobody waits for a lock, so a dead run blocks nothing.

STORE/champions/MODEL/NUMBER.json   a change
                      NUMBER.done   there once its writer will not touch the alias again
                      NUMBER.news   there if a run made it, so that some run must report it
                      NUMBER.told   the run that did
STORE/held/MODEL/VERSION.ID         a version that is about to get the alias, which no cleaning may delete
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from trimtab.registry.client import Registry
from trimtab.registry.versions import Change, Version, number_of
from trimtab.store.artifacts import Store
from trimtab.store.hashing import digest
from trimtab.versions import from_json, to_json

SECONDS_UNTIL_ABANDONED = 3600  # a writer that has not finished by then is dead
KEPT_ENTRIES = 8  # the history itself is in the registry


class ChampionLog:
    def __init__(self, registry: Registry, store: Store) -> None:
        """The model must be registered already."""
        self.registry, self.storage = registry, store.storage
        # The URI is left out, since a pod and a laptop may reach one server by two addresses.
        self.folder = f"{store.root}/champions/{digest([registry.name, registry.created()])[:16]}"
        self.held_folder = f"{store.root}/held/{Path(self.folder).name}"

    def champion(self) -> Version | None:
        """Return the champion, after completing any change whose writer is slow or dead."""
        if not (unfinished := {number: self._read(number) for number in self._unfinished()}):
            return self.registry.champion()
        explained = {number for change in unfinished.values() for number in (change.previous, change.champion)}
        champion = self.registry.champion()
        if number_of(champion) in explained:  # anywhere else, a person has put the alias since
            latest = self._follow_log()
            champion = self.registry.version(latest.champion) if latest.champion else None
        for number, change in unfinished.items():
            if time.time() - change.time > SECONDS_UNTIL_ABANDONED:
                self.storage.write(self._uri(number, "done"), b"")
        return champion

    def resume_rollback(self) -> Change | None:
        """Complete and return the last change, if it is a rollback whose command was cut short."""
        if (number := self._last()) not in self._unfinished() or (change := self._read(number)).kind != "rolled back":
            return None
        if number_of(self.champion()) != change.champion:
            return None
        self.storage.write(self._uri(number, "done"), b"")
        return change

    def commit(self, change: Change) -> bool:
        """Make the change, or return False if the champion is no longer `change.previous`."""
        number, record = self._last() + 1, to_json(asdict(change))
        if number_of(self.champion()) != change.previous:
            return False
        if change.run_id:  # first, so that no kill can leave the change without it
            self.storage.write(self._uri(number, "news"), b"")
        self.storage.write(self._uri(number), record, only_if_new=True)
        if self.storage.read(self._uri(number)) != record:  # a retried write can lose to itself, so look
            return False
        self._follow_log()
        self.storage.write(self._uri(number, "done"), b"")
        for kind in ("json", "done", "news", "told"):
            self.storage.delete(self._uri(number - KEPT_ENTRIES, kind))
        return True

    def claim_news(self, run_id: str, champion: int) -> bool:
        """Return whether this run is the one to report a promotion: its own, or the last one if nobody has.

        The run that made a promotion may be killed before it can say so, and a deploy script would then miss it.
        """
        uris, is_claimed = self.storage.files(self.folder), False
        last = max(numbers := _numbers(uris), default=0)
        for number in (number for number in numbers if self._uri(number, "news") in uris):
            change = self._read(number)
            if change.run_id == run_id or (change.run_id and number == last and change.champion == champion):
                self.storage.write(told := self._uri(number, "told"), run_id.encode(), only_if_new=True)
                is_claimed |= self.storage.read(told) == run_id.encode()
        return is_claimed

    def release_news(self, run_id: str) -> None:
        """Let another run report what this one had claimed."""
        for uri in self.storage.files(self.folder):
            if uri.endswith(".told") and self.storage.read(uri) == run_id.encode():
                self.storage.delete(uri)

    @contextmanager
    def holding(self, number: int) -> Iterator[None]:
        """Keep cleaning from a version. Check its files inside, since cleaning may have come first."""
        self.storage.write(uri := f"{self.held_folder}/{number}.{uuid.uuid4().hex}", str(time.time()).encode())
        try:
            yield
        finally:
            self.storage.delete(uri)

    def in_use(self) -> set[int]:
        """Return the held versions and the champion. Holds are read first, since one ends after the alias moves."""
        since = {uri: float(self.storage.read(uri) or 0) for uri in self.storage.files(self.held_folder)}
        held = {int(Path(uri).stem) for uri in since if time.time() - since[uri] < SECONDS_UNTIL_ABANDONED}
        return held | {number_of(self.champion())}

    def _follow_log(self) -> Change:
        """Apply the last change, and look again: a later one may have landed first, and been undone by this one."""
        while True:
            self.registry.apply(change := self._read(number := self._last()))
            if self._last() == number:
                return change

    def _last(self) -> int:
        return max(_numbers(self.storage.files(self.folder)), default=0)

    def _unfinished(self) -> list[int]:
        uris = self.storage.files(self.folder)
        return [number for number in _numbers(uris) if self._uri(number, "done") not in uris]

    def _read(self, number: int) -> Change:
        return Change(**from_json(self.storage.read(self._uri(number)) or b"", self._uri(number)))

    def _uri(self, number: int, kind: str = "json") -> str:
        return f"{self.folder}/{number:06d}.{kind}"


def _numbers(uris: list[str]) -> list[int]:
    return [int(Path(uri).stem) for uri in uris if uri.endswith(".json")]
