"""Checkpoints as artifacts under their stage's key, so that a process with an empty disk finds them.

STORE/checkpoints/KEY/STEP                       rank 0's part, whose manifest says how many parts there are
STORE/checkpoints/KEY/STEP/ATTEMPT-parts/RANK    each other rank's part, tied to that of rank 0 by its attempt

Each rank uploads its own part, and a checkpoint is whole once all are there.
"""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from trimtab.distributed import ranks
from trimtab.errors import InputError, TrimtabError
from trimtab.store.artifacts import OWN_MANIFEST, Artifact, Manifest, Store
from trimtab.tracking.history import History

log = logging.getLogger(__name__)

KEPT = 2  # the older one stands in if the newer turns out damaged


class StoredCheckpoints:
    def __init__(self, store: Store, key: str, scratch: Path, history: History) -> None:
        self.store, self.name, self.scratch, self.history = store, f"checkpoints/{key}", scratch, history
        self.downloads = scratch / "resumed"
        self.uploader = ThreadPoolExecutor(1)
        self.upload: Future[TrimtabError | None] | None = None

    def latest(self, needed: Callable[[int], Iterable[int]] = range) -> tuple[int, Path] | None:
        for step in reversed(ranks.on_rank_zero(self._steps)):
            try:
                folder = self._download(self._parts(step, needed))
            except InputError:
                folder = None
            if all(ranks.all_gather(folder is not None)) and folder:
                self.history.restore(folder)
                log.info("Going on from the checkpoint of step %d.", max(0, step))
                return step, folder
            log.warning("The checkpoint of step %d is not whole, so it was skipped.", step)
            if ranks.is_rank_zero():
                self.store.forget(self.name, str(step))  # so that this run can store that step again
        return None

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        """Write this rank's part to the local disk, and upload it while training goes on."""
        if self.upload and ranks.world_size == 1:
            self.upload.cancel()  # one that still waits for its turn is out of date
        elif self.upload:  # ranks that each skipped other steps might never store a whole checkpoint, so they wait
            for fault in filter(None, ranks.all_gather(self.upload.result())[1:]):  # only rank 0 has a log
                log.warning("Another rank's part of the last checkpoint was not stored: %s", fault)
        shutil.rmtree(self.downloads, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        write(folder)
        part = ranks.on_rank_zero(lambda: Manifest(self.name, str(step), metrics={"parts": ranks.world_size}))
        if ranks.is_rank_zero():
            self.history.save(folder)
        else:
            part = Manifest(_other_parts(part), str(ranks.rank))
        self.upload = self.uploader.submit(self._publish, step, folder, part)
        self.upload.add_done_callback(lambda _: shutil.rmtree(folder))

    def wait(self) -> None:
        for fault in ranks.all_gather(self.upload.result() if self.upload else None):
            if fault:
                raise fault

    def close(self) -> None:
        self.uploader.shutdown()

    def clear(self) -> None:
        self.close()
        self.store.storage.delete(f"{self.store.root}/{self.name}")

    def _parts(self, step: int, needed: Callable[[int], Iterable[int]]) -> list[Artifact]:
        """Return the needed parts of a checkpoint, or none if any of them is missing."""
        if not (first := self.store.find(self.name, str(step))):
            return []
        numbers = set(needed(first.manifest.metrics["parts"])) - {0}
        others = [part for number in numbers if (part := self.store.find(_other_parts(first.manifest), str(number)))]
        return [first, *others] if len(others) == len(numbers) else []

    def _download(self, parts: list[Artifact]) -> Path | None:
        """Return one folder with the files of all these parts."""
        if not parts:
            return None
        self.downloads.mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=self.downloads))
        for part in parts:
            for file in part.fetch(self.downloads).iterdir():
                if file.name != OWN_MANIFEST:
                    (folder / file.name).symlink_to(file.resolve())
        return folder

    def _publish(self, step: int, folder: Path, part: Manifest) -> TrimtabError | None:
        try:
            self.store.publish(folder, part)
            if part.stage == self.name:
                self._remove_old(step)
        except (TrimtabError, OSError) as fault:
            log.warning("The checkpoint of step %d was not stored: %s", step, fault)
            return fault if isinstance(fault, TrimtabError) else TrimtabError(str(fault))
        return None

    def _remove_old(self, newest: int) -> None:
        steps = [step for step in self._steps() if step <= newest]
        kept = [step for step in steps if self._parts(step, range)][-KEPT:]
        for old in (step for step in steps if kept and step < kept[0]):
            self.store.storage.delete(f"{self.store.root}/{self.name}/{old}")

    def _steps(self) -> list[int]:
        folder = f"{self.store.root}/{self.name}/"
        uris = self.store.storage.files(folder)
        return sorted({int(uri.removeprefix(folder).split("/")[0]) for uri in uris})


def _other_parts(first: Manifest) -> str:
    return f"{first.stage}/{first.key}/{first.attempt}-parts"
