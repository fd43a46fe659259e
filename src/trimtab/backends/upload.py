"""Copy a config's local files into the store, where pods can read them. Their digests, and so all keys, stay."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trimtab.config.locations import Kind
from trimtab.config.schema import Config
from trimtab.data.sources import Sources, temporary_sources
from trimtab.errors import InputError
from trimtab.store.hashing import digest, file_digest
from trimtab.store.storage import storage_for


def uploaded(config: Config) -> dict[str, Any]:
    """Return the config as it would be written with its local files in the store."""
    local: list[tuple[Kind, str]] = []

    def note(kind: Kind, source: str) -> str:
        if source.startswith("/"):
            local.append((kind, source))
        return source

    config.written(note)
    with temporary_sources(config.tracking_uri) as sources:
        scorers = [(kind, source) for kind, source in local if kind in ("code", "file")]
        moved = _upload_scorers(scorers, sources, config.store) if scorers else {}
        moved |= {each: _upload_input(*each, sources, config.store) for each in set(local) - set(scorers)}
    return config.written(lambda kind, source: moved.get((kind, source), source))


def _upload_input(kind: Kind, source: str, sources: Sources, store: str) -> str:
    pin = sources.pin(kind, source)
    if kind == "model":
        files = [path for path in Path(source).rglob("*") if path.is_file() and "/." not in str(path)[len(source) :]]
        names = {str(path): path.relative_to(source).as_posix() for path in files}
    else:  # numbered, to keep their order
        names = {path: f"{number:06}-{Path(path).name}" for number, path in enumerate(pin.files)}
    folder = f"{store}/inputs/{pin.digest[:32]}"
    _upload(names, pin.files, folder, sources.scratch)
    # A glob takes every file, where a folder's test splits would be left out.
    return f"{folder}/*" if kind == "data" and len(names) > 1 else folder


def _upload_scorers(local: Sequence[tuple[Kind, str]], sources: Sources, store: str) -> dict[tuple[Kind, str], str]:
    """Scorers and their files share one folder, in which they lie as they do here, so that they find each other."""
    files = {path: sha for each in local for path, sha in sources.pin(*each).files.items()}
    root = os.path.commonpath([Path(path).parent for path in (*files, *(source for _, source in local))])
    names = {path: Path(path).relative_to(root).as_posix() for path in files}
    folder = f"{store}/inputs/{digest({names[path]: sha for path, sha in files.items()})[:32]}"
    _upload(names, files, folder, sources.scratch)
    return {(kind, source): f"{folder}/{Path(source).relative_to(root).as_posix()}" for kind, source in local}


def _upload(names: dict[str, str], hashes: dict[str, str], folder: str, scratch: Path) -> None:
    storage, copy = storage_for(folder), scratch / "copy"
    present = set(storage.files(folder))
    for path, name in names.items():
        if f"{folder}/{name}" not in present:
            storage_for(path).copy(path, copy)
            if path in hashes and file_digest(copy) != hashes[path]:
                raise InputError(f"{path} changed while it was being uploaded. Try again.")
            storage.upload(copy, f"{folder}/{name}")
