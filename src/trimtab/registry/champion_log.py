"""Move the `champion` alias only if it is still where the mover saw it.

MLflow has no conditional write, but the store has. So a change first takes the next number in a log, which only one
writer can, and the alias then follows the log's last entry. Nobody waits for a lock, so a dead run blocks nothing.

STORE/champions/MODEL/NUMBER.json   a change
                      NUMBER.done   there once its writer will not touch the alias again
"""

import time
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
        self.storage.write(self._uri(number), record, only_if_new=True)
        if self.storage.read(self._uri(number)) != record:  # a retried write can lose to itself, so look
            return False
        self._follow_log()
        self.storage.write(self._uri(number, "done"), b"")
        for kind in ("json", "done"):
            self.storage.delete(self._uri(number - KEPT_ENTRIES, kind))
        return True

    def _follow_log(self) -> Change:
        """Apply the last change, and look again: a later one may have landed first, and been undone by this one."""
        while True:
            self.registry.apply(change := self._read(number := self._last()))
            if self._last() == number:
                return change

    def _last(self) -> int:
        return max((int(Path(uri).stem) for uri in self.storage.files(self.folder)), default=0)

    def _unfinished(self) -> list[int]:
        uris = self.storage.files(self.folder)
        return [number for uri in uris if self._uri(number := int(Path(uri).stem), "done") not in uris]

    def _read(self, number: int) -> Change:
        return Change(**from_json(self.storage.read(self._uri(number)) or b"", self._uri(number)))

    def _uri(self, number: int, kind: str = "json") -> str:
        return f"{self.folder}/{number:06d}.{kind}"
