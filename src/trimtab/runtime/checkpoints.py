"""Checkpoints as artifacts under their stage's key, so that a process with an empty disk finds them."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from trimtab.errors import InputError, TrimtabError
from trimtab.store.artifacts import Manifest, Store
from trimtab.tracking.history import History

log = logging.getLogger(__name__)

KEPT = 2  # the older one stands in if the newer turns out damaged


class StoredCheckpoints:
    def __init__(self, store: Store, key: str, scratch: Path, history: History) -> None:
        self.store, self.name, self.scratch, self.history = store, f"checkpoints/{key}", scratch, history
        self.uploader = ThreadPoolExecutor(1)
        self.upload: Future[TrimtabError | None] | None = None

    def latest(self) -> tuple[int, Path] | None:
        for step in reversed(self._steps()):
            try:
                if checkpoint := self.store.find(self.name, str(step)):
                    folder = checkpoint.fetch(self.scratch)
                    self.history.restore(folder)
                    log.info("Going on from the checkpoint of step %d.", step)
                    return step, folder
            except InputError:
                self.store.forget(self.name, str(step))
            log.warning("The checkpoint of step %d is not whole, so it was skipped.", step)
        return None

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        """Write it to the local disk, and upload it while training goes on."""
        if self.upload:
            self.upload.cancel()  # one that still waits for its turn is out of date
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        write(folder)
        self.history.save(folder)
        self.upload = self.uploader.submit(self._publish, step, folder)
        self.upload.add_done_callback(lambda _: shutil.rmtree(folder))

    def wait(self) -> None:
        if self.upload and (fault := self.upload.result()):
            raise fault

    def close(self) -> None:
        self.uploader.shutdown()

    def clear(self) -> None:
        self.close()
        self.store.storage.delete(f"{self.store.root}/{self.name}")

    def _publish(self, step: int, folder: Path) -> TrimtabError | None:
        try:
            self.store.publish(folder, Manifest(self.name, str(step)))
            for old in [earlier for earlier in self._steps() if earlier <= step][:-KEPT]:
                self.store.storage.delete(f"{self.store.root}/{self.name}/{old}")
        except (TrimtabError, OSError) as fault:
            log.warning("The checkpoint of step %d was not stored: %s", step, fault)
            return fault if isinstance(fault, TrimtabError) else TrimtabError(str(fault))
        return None

    def _steps(self) -> list[int]:
        folder = f"{self.store.root}/{self.name}/"
        uris = self.store.storage.files(folder)
        return sorted({int(uri.removeprefix(folder).split("/")[0]) for uri in uris})
