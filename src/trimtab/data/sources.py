"""Pin what a config names to its content once, when a run starts. Every stage then gets those same bytes."""

import importlib.util
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.config.locations import DATA_SUFFIXES, Kind, data_suffix
from trimtab.data.scorer_files import local_imports
from trimtab.errors import InputError
from trimtab.store import hub
from trimtab.store.artifacts import Artifact, Store
from trimtab.store.hashing import digest, file_digest
from trimtab.store.storage import storage_for
from trimtab.tracking.registry import Registry

_MODEL_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".tiktoken", ".safetensors", ".bin")


@dataclass(frozen=True)
class Pin:
    digest: str
    files: dict[str, str] = field(default_factory=dict)  # SHA-256 by URI
    revision: str | None = None  # on the hub, or in the model registry


class DataFile(NamedTuple):
    name: str
    path: Path | None  # None for a hub data set
    revision: str | None = None


@dataclass
class Sources:
    scratch: Path
    tracking_uri: str
    allow_pickle: bool = False
    pins: dict[str, dict[str, Any]] = field(default_factory=dict)
    store: Store | None = None  # remembers hub models, where the pins will make keys
    _fetched: dict[str, Path] = field(default_factory=dict, init=False)

    def pin(self, kind: Kind, source: str) -> Pin:
        if (name := f"{kind} {source}") not in self.pins:
            make = {"data": _pin_data, "model": self._pin_model, "code": _pin_code}[kind]
            self.pins[name] = asdict(make(source))
        return Pin(**self.pins[name])

    def digest(self, kind: Kind, source: str) -> str:
        return self.pin(kind, source).digest

    def data(self, source: str) -> list[DataFile]:
        pin = self.pin("data", source)
        if pin.revision:
            return [DataFile(source, None, pin.revision)]
        return [DataFile(uri, self._file(uri, sha)) for uri, sha in pin.files.items()]

    def code(self, source: str) -> Path:
        """Return the scorer's file, with the files that it imports beside it."""
        pin, where = self.pin("code", source), source.rpartition(":")[0]
        scorer = where if where in pin.files else next(iter(pin.files))  # an installed module has one file
        folder = scorer.rpartition("/")[0]
        spare = {uri: self.scratch / pin.digest / uri.removeprefix(f"{folder}/") for uri in pin.files}
        return {uri: self._file(uri, sha, spare[uri]) for uri, sha in pin.files.items()}[scorer]

    def model(self, source: str, weights: bool = True) -> Path:
        """A local folder. Without `weights`, it may hold only the config and the tokenizer."""
        if source in self._fetched:
            return self._fetched[source]
        folder = self._model_folder(source, weights)
        if weights:
            if not self.allow_pickle and any(folder.glob(hub.PICKLED)) and not any(folder.glob("*.safetensors")):
                raise _pickled(source)
            self._fetched[source] = folder
        return folder

    def artifact(self, artifact: Artifact) -> Path:
        if artifact.uri not in self._fetched:
            self._fetched[artifact.uri] = artifact.fetch(self.scratch)
        return self._fetched[artifact.uri]

    def _model_folder(self, source: str, weights: bool) -> Path:
        pin = self.pin("model", source)
        if source.startswith("models:/"):
            registry, _ = Registry.of(source, self.tracking_uri)
            self._fetched[source] = registry.download(str(pin.revision), self.scratch / pin.digest)
            return self._fetched[source]
        if pin.revision:
            folder = hub.download_model(source, pin.revision, hub.SAFETENSORS if weights else None)
            if weights and not any(folder.rglob("*.safetensors")):
                if not self.allow_pickle:
                    raise _pickled(source)
                hub.download_model(source, pin.revision, hub.PICKLED)
            return folder
        if artifact := Artifact.at(source):
            return self.artifact(artifact)
        folder = self.scratch / pin.digest if "://" in source else Path(source)
        for uri, sha in pin.files.items():
            if weights or not uri.endswith((".safetensors", ".bin")):
                self._file(uri, sha, folder / uri.removeprefix(source).lstrip("/"))
        return folder

    def _file(self, uri: str, sha: str, spare: Path | None = None) -> Path:
        path = storage_for(uri).fetch(uri, spare or self.scratch / sha / Path(uri).name)
        if not path.is_file() or file_digest(path) != sha:
            raise InputError(f"{uri} has changed since the run pinned it. Restore it, or start a new run.")
        return path

    def _pin_model(self, source: str) -> Pin:
        if source.startswith("models:/"):
            registry, reference = Registry.of(source, self.tracking_uri)
            version = registry.resolve(reference)
            return Pin(version.digest, revision=version.number)
        if _is_on_hub(source):
            model_digest, commit = hub.pin_model(source, self.store)
            return Pin(model_digest, revision=commit)
        if artifact := Artifact.at(source):
            return Pin(artifact.digest)
        storage, folder = storage_for(source), source.rstrip("/")
        uris = [uri for uri in _visible(folder) if uri.endswith(_MODEL_SUFFIXES)]
        if f"{folder}/config.json" not in uris:
            raise InputError(f"{source} is not a model's folder: it has no config.json. Check the path.")
        files = {uri: storage.digest(uri) for uri in uris}
        return Pin(digest({uri.removeprefix(folder): sha for uri, sha in files.items()}), files)


@contextmanager
def temporary_sources(tracking_uri: str, allow_pickle: bool = False) -> Iterator[Sources]:
    """What is fetched from S3 or the registry is removed on the way out."""
    with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch:
        yield Sources(Path(scratch), tracking_uri, allow_pickle)


def _pin_data(source: str) -> Pin:
    if _is_on_hub(source):
        if "/" not in source:
            raise InputError(f"{source} is not a file or folder, nor a hub data set's owner/name. Check it.")
        revision = hub.dataset_revision(source)
        return Pin(digest([source, revision]), revision=revision)
    storage = storage_for(source)
    uris = storage.matching(source) or [uri for uri in _visible(source) if data_suffix(uri) in DATA_SUFFIXES]
    if not uris:
        raise InputError(f"{source}: no data file is there. Relative paths start at the config's folder.")
    files = {uri: storage.digest(uri) for uri in uris}
    return Pin(digest([(data_suffix(uri), sha) for uri, sha in files.items()]), files)


def _pin_code(source: str) -> Pin:
    where, _, name = source.rpartition(":")
    try:
        spec = None if where.endswith(".py") else importlib.util.find_spec(where)
    except ImportError:
        spec = None
    uri = spec.origin if spec and spec.origin else where
    if not (storage := storage_for(uri)).matching(uri):
        raise InputError(f"{where} is no file or installed module. Relative paths start at the config's folder.")
    sha, folder = storage.digest(uri), uri.rpartition("/")[0]
    imports = {} if spec else {each: storage.digest(each) for each in local_imports(uri)}
    by_path = [(each.removeprefix(folder), imported) for each, imported in imports.items()]
    return Pin(digest([name, sha, *by_path]), {uri: sha} | imports)


def _is_on_hub(source: str) -> bool:
    return "://" not in source and not Path(source).is_absolute()


def _visible(folder: str) -> list[str]:
    """A folder's files, less those that tools keep for themselves."""
    below = {uri: uri.removeprefix(folder.rstrip("/")) for uri in storage_for(folder).files(folder)}
    return [uri for uri, path in below.items() if "/." not in path and "/_" not in path]


def _pickled(source: str) -> InputError:
    return InputError(f"{source} has no safetensors weights. If you trust its pickles, set allow_pickle: true.")
