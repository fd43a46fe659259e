"""Checkpoints as artifacts under their stage's key, so that a process with an empty disk finds them."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

from trimtab.errors import InputError
from trimtab.store.artifacts import Manifest, Store
from trimtab.tracking.history import History

log = logging.getLogger(__name__)

KEPT = 2  # the older one stands in if the newer turns out damaged


class StoredCheckpoints:
    def __init__(self, store: Store, key: str, scratch: Path, history: History) -> None:
        self.store, self.name, self.scratch, self.history = store, f"checkpoints/{key}", scratch, history

    def latest(self) -> tuple[int, Path] | None:
        for step in reversed(self._steps()):
            try:
                if checkpoint := self.store.find(self.name, str(step)):
                    folder = checkpoint.fetch(self.scratch)
                    self.history.restore(checkpoint)
                    return step, folder
            except InputError:
                self.store.forget(self.name, str(step))
            log.warning("The checkpoint of step %d is not whole, so it was skipped.", step)
        return None

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        write(folder)
        self.history.save(folder)
        self.store.publish(folder, Manifest(self.name, str(step)))
        for old in [earlier for earlier in self._steps() if earlier <= step][:-KEPT]:
            self.store.storage.delete(f"{self.store.root}/{self.name}/{old}")

    def clear(self) -> None:
        self.store.storage.delete(f"{self.store.root}/{self.name}")

    def _steps(self) -> list[int]:
        folder = f"{self.store.root}/{self.name}/"
        return sorted(
            {int(uri.removeprefix(folder).split("/")[0]) for uri in self.store.storage.files(folder)}
        )
