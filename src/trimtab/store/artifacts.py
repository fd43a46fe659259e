"""Artifacts: folders that are whole or absent.

STORE/STAGE/KEY/ATTEMPT/...             the files, then a copy of the manifest; this is the artifact's URI
STORE/STAGE/KEY/manifest.json           written last, and only if absent, so racing runs need no lock
STORE/forced/KEY.json                   what `--force` last added to that key
"""

import hashlib
import logging
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from trimtab.errors import InputError
from trimtab.store.hashing import digest, file_digest
from trimtab.store.storage import storage_for
from trimtab.versions import from_json, to_json

log = logging.getLogger(__name__)

OWN_MANIFEST = ".manifest.json"  # hidden, so that `datasets` and pyarrow pass over it
ORIGIN = "_origin.json"  # a policy's provenance; the underscore keeps it out of the digest, since it holds paths


@dataclass(frozen=True)
class Manifest:
    stage: str
    key: str
    attempt: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    narrow_keys: dict[str, str] = field(default_factory=dict)  # a key for each part, for stages that read only one
    inputs: dict[str, str] = field(default_factory=dict)  # upstream artifacts' URIs, by stage
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # `size` and `sha256`, by name
    metrics: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # for an alarm or a verdict


@dataclass(frozen=True)
class Artifact:
    uri: str
    manifest: Manifest

    @classmethod
    def at(cls, uri: str) -> Self | None:
        uri = uri.rstrip("/")
        stored = storage_for(uri).read(f"{uri}/{OWN_MANIFEST}")
        return None if stored is None else cls(uri, Manifest(**from_json(stored, f"{uri}/{OWN_MANIFEST}")))

    @classmethod
    def open(cls, uri: str) -> Self:
        if artifact := cls.at(uri):
            return artifact
        raise InputError(f"{uri} is not a trimtab artifact. Use a `uri` that `trimtab run` printed.")

    @property
    def digest(self) -> str:
        """Of its content, wherever and whenever it was made. Logs hold timings, so they do not count."""
        return digest({name: entry for name, entry in self.manifest.files.items() if name[0] not in "._"})

    def input(self, stage: str) -> "Artifact":
        """An upstream artifact: in this one's store, which may have moved, or else where it was."""
        recorded = self.manifest.inputs[stage]
        beside = "/".join(self.uri.split("/")[:-3] + recorded.split("/")[-3:])
        return Artifact.at(beside) or Artifact.open(recorded)

    def read(self, name: str) -> dict[str, Any]:
        """One of its JSON files, or nothing if it has none of that name."""
        if name not in self.manifest.files:
            return {}
        uri = f"{self.uri}/{name}"
        stored = storage_for(uri).read(uri) or b""
        if hashlib.sha256(stored).hexdigest() != self.manifest.files[name]["sha256"]:
            raise self._damaged(name, "is not the file that was stored")
        return from_json(stored, uri)

    def fetch(self, scratch: Path) -> Path:
        """A local folder with its files, each checked against the manifest."""
        storage = storage_for(self.uri)
        if missing := self.missing():
            raise self._damaged(missing[0], "is missing")
        for name, entry in self.manifest.files.items():
            path = storage.fetch(f"{self.uri}/{name}", scratch / self.manifest.attempt / name)
            if file_digest(path) != entry["sha256"]:
                raise self._damaged(name, "is not the file that was stored")
        return scratch / self.manifest.attempt if "://" in self.uri else Path(self.uri)

    def missing(self) -> list[str]:
        present = set(storage_for(self.uri).files(self.uri))
        return [name for name in (*self.manifest.files, OWN_MANIFEST) if f"{self.uri}/{name}" not in present]

    def _damaged(self, name: str, fault: str) -> InputError:
        return InputError(f"{self.uri} is damaged: {name} {fault}. Delete that folder, and run again to rebuild it.")


class Store:
    def __init__(self, root: str) -> None:
        self.root, self.storage = root, storage_for(root)

    def read(self, path: str) -> dict[str, Any]:
        """Return the JSON record at a path in the store, which is empty if there is none."""
        stored = self.storage.read(uri := f"{self.root}/{path}")
        return {} if stored is None else from_json(stored, uri)

    def write(self, path: str, record: dict[str, Any], *, only_if_new: bool = False) -> bool:
        return self.storage.write(f"{self.root}/{path}", to_json(record), only_if_new=only_if_new)

    def find(self, stage: str, key: str) -> Artifact | None:
        if not (record := self.read(f"{stage}/{key}/manifest.json")):
            return None
        artifact = self._artifact(Manifest(**record))
        if missing := artifact.missing():
            log.warning("%s has lost %s, so it is not used.", artifact.uri, missing[0])
            self.forget(stage, key)
            return None
        return artifact

    def publish(self, folder: Path, manifest: Manifest) -> Artifact:
        """Store a folder, using it up. If another run stored this key first, its artifact is the answer."""
        artifact = self._artifact(manifest)
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            name = path.relative_to(folder).as_posix()
            manifest.files[name] = {"size": path.stat().st_size, "sha256": file_digest(path)}
            self.storage.upload(path, f"{artifact.uri}/{name}")
        record = to_json(asdict(manifest))
        self.storage.write(f"{artifact.uri}/{OWN_MANIFEST}", record)
        while not self.storage.write(self._record(manifest.stage, manifest.key), record, only_if_new=True):
            if winner := self.find(manifest.stage, manifest.key):
                if winner.uri != artifact.uri:  # a retried write can lose to itself
                    self.storage.delete(artifact.uri)
                return winner
        return artifact

    def remove_hidden(self, artifact: Artifact, name: str) -> None:
        """Delete a file that is no part of the artifact's digest. The manifests go first, so it stays whole."""
        made = artifact.manifest
        made.files.pop(name, None)
        for uri in (self._record(made.stage, made.key), f"{artifact.uri}/{OWN_MANIFEST}"):
            self.storage.write(uri, to_json(asdict(made)))
        self.storage.delete(f"{artifact.uri}/{name}")

    def forget(self, stage: str, key: str) -> None:
        self.storage.delete(self._record(stage, key))

    def force(self, key: str, salt: str) -> None:
        """From now on, the stage with this key gets another key. Nothing is deleted."""
        self.write(f"forced/{key}.json", {"salt": salt})

    def salt(self, key: str) -> str | None:
        return self.read(f"forced/{key}.json").get("salt")

    def _record(self, stage: str, key: str) -> str:
        return f"{self.root}/{stage}/{key}/manifest.json"

    def _artifact(self, manifest: Manifest) -> Artifact:
        return Artifact(f"{self.root}/{manifest.stage}/{manifest.key}/{manifest.attempt}", manifest)
