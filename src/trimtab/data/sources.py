"""Pin what a config names to its content once, when a run starts. Every stage then gets those same bytes.

A stage reads a private copy of a data file. Local models are too large to copy, and a scorer may look for files beside
its own, so those are read where they lie, and watched.
"""

import importlib.util
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.config.locations import Kind, data_suffix
from trimtab.data import adapter_folders
from trimtab.data.folders import data_files
from trimtab.data.scorer_files import local_imports
from trimtab.data.watching import Watch
from trimtab.errors import InputError
from trimtab.registry.client import Registry
from trimtab.store.artifacts import Artifact, Store
from trimtab.store.hashing import digest, file_digest
from trimtab.store.storage import storage_for

_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_MODEL_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".tiktoken", *_WEIGHT_SUFFIXES)


@dataclass(frozen=True)
class Pin:
    digest: str
    files: dict[str, str] = field(default_factory=dict)  # SHA-256 by URI
    revision: str | None = None  # on the hub, or in the model registry


class DataFile(NamedTuple):
    name: str
    path: Path | None  # None for a hub data set
    revision: str | None = None


class Code(NamedTuple):
    file: Path
    helpers: list[Path]  # the files beside it that it imports
    digests: dict[str, str]  # of all that importing it may read, by source


@dataclass
class Sources:
    scratch: Path
    tracking_uri: str
    allow_pickle: bool = False
    pins: dict[str, dict[str, Any]] = field(default_factory=dict)
    store: Store | None = None  # while a run is planned; it remembers hub models and forced stages
    _fetched: dict[str, Path] = field(default_factory=dict, init=False)
    _watches: dict[str, Watch] = field(default_factory=dict, repr=False)

    def pin(self, kind: Kind, source: str) -> Pin:
        if (name := f"{kind} {source}") not in self.pins:
            make: dict[Kind, Callable[[str], Pin]] = {
                "data": _pin_data,
                "model": self._pin_model,
                "code": _pin_code,
                "file": _pin_file,
            }
            self.pins[name] = asdict(make[kind](source))
        return Pin(**self.pins[name])

    def digest(self, kind: Kind, source: str) -> str:
        return self.pin(kind, source).digest

    def data(self, source: str) -> list[DataFile]:
        pin = self.pin("data", source)
        if pin.revision:
            return [DataFile(source, None, pin.revision)]
        return [DataFile(uri, self._copy(uri, sha)) for uri, sha in pin.files.items()]

    def code(self, source: str, declared: Sequence[str] = ()) -> Code:
        """Return a scorer's file. Those that it imports or has declared lie at the same paths from it as ever."""
        for each in declared:
            self._scorer_files(f"file {each}", self.pin("file", each).files, partial(_declared, each))
        pin, where = self.pin("code", source), source.rpartition(":")[0]
        scorer = where if where in pin.files else next(iter(pin.files))  # an installed module has one file
        imported = {uri: sha for uri, sha in pin.files.items() if uri != scorer}
        helpers = self._scorer_files(f"code {source}", imported, imported.keys)
        [file] = self._scorer_files(scorer, {scorer: pin.files[scorer]})  # it is read once, at once, so needs no watch
        return Code(file, helpers, pin.files | {each: self.digest("file", each) for each in declared})

    def salt(self, stage: str) -> str | None:
        """Return what `--force` added to the stage's key, in this run or an earlier one."""
        return self.pins.get(f"forced {stage}", {}).get("digest")

    def pin_salt(self, stage: str, key: str) -> None:
        if self.store and (salt := self.store.salt(key)):
            self.pins[f"forced {stage}"] = asdict(Pin(salt))

    def require_unchanged(self) -> None:
        """Call this before storing anything that was computed from local models or a scorer's files."""
        for watch in self._watches.values():
            watch.require_unchanged()

    def model(self, source: str, weights: bool = True) -> Path:
        """A local folder. Without `weights`, it may hold only the config and the tokenizer."""
        folder = self._own_files(source, weights)
        if adapter_folders.is_adapter(folder):
            return adapter_folders.with_base(self._own_files(source, weights=True), self, weights)
        return folder

    def _own_files(self, source: str, weights: bool) -> Path:
        if source in self._fetched:
            return self._fetched[source]
        folder = self._model_folder(source, weights)
        if weights:
            if not self.allow_pickle and _has_only_pickles(folder):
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
            from trimtab.store import hub

            folder = hub.download_model(source, pin.revision, hub.SAFETENSORS if weights else None)
            if weights and not any(folder.rglob("*.safetensors")):
                if not self.allow_pickle:
                    raise _pickled(source)
                hub.download_model(source, pin.revision, hub.PICKLED)
            return folder
        if artifact := Artifact.at(source):
            return self.artifact(artifact)
        folder = self.scratch / pin.digest if "://" in source else Path(source)
        if "://" not in source:
            self._watch(f"model {source}", pin.files, lambda: {*pin.files, *_loaded_from(folder)})
        for uri, sha in pin.files.items():
            if weights or not uri.endswith(_WEIGHT_SUFFIXES):
                _checked(uri, sha, storage_for(uri).fetch(uri, folder / uri.removeprefix(source).lstrip("/")))
        return folder

    def _copy(self, uri: str, sha: str) -> Path:
        if (name := f"{sha} {uri}") not in self._fetched:
            copy = self.scratch / sha / Path(uri).name
            with suppress(FileNotFoundError):
                storage_for(uri).copy(uri, copy)
            self._fetched[name] = _checked(uri, sha, copy)
        return self._fetched[name]

    def _scorer_files(
        self, name: str, files: dict[str, str], listing: Callable[[], Collection[str]] | None = None
    ) -> list[Path]:
        """Files from S3 are laid out here as they are there."""
        if listing and not any("://" in uri for uri in files):
            self._watch(name, files, listing)
        paths = {uri: storage_for(uri).fetch(uri, self._mirrored(uri)) for uri in files}
        return [_checked(uri, files[uri], path) for uri, path in paths.items()]

    def _mirrored(self, uri: str) -> Path:
        return self.scratch / "scorers" / os.path.normpath(f"/{uri.removeprefix('s3://')}").lstrip("/")

    def _watch(self, name: str, pinned: Collection[str], listing: Callable[[], Collection[str]]) -> None:
        """Begin before the files are hashed, so that no change falls between the two."""
        if name not in self._watches:
            self._watches[name] = Watch(listing)
        if added := self._watches[name].stamps.keys() - pinned:
            raise InputError(f"{min(added)} has appeared since the run pinned its inputs. Start a new run.")

    def _pin_model(self, source: str) -> Pin:
        if source.startswith("models:/"):
            registry, reference = Registry.of(source, self.tracking_uri)
            version = registry.resolve(reference)
            return Pin(version.digest, revision=str(version.number))
        if _is_on_hub(source):
            from trimtab.store import hub  # its imports are slow, and local files need none of them

            model_digest, commit = hub.pin_model(source, self.store)
            adapter = hub.adapter_config(source, commit)
            return Pin(adapter_folders.digest_with_base(model_digest, adapter, source, self), revision=commit)
        if artifact := Artifact.at(source):
            return Pin(artifact.digest)
        storage, folder = storage_for(source), source.rstrip("/")
        uris = [uri for uri in _visible(folder) if uri.endswith(_MODEL_SUFFIXES)]
        is_adapter = adapter_folders.holds_adapter([uri.removeprefix(f"{folder}/") for uri in uris])
        if f"{folder}/config.json" not in uris and not is_adapter:
            raise InputError(f"{source} is not a model's folder: it has no config.json. Check the path.")
        files = {uri: storage.digest(uri) for uri in uris}
        own = digest({uri.removeprefix(folder): sha for uri, sha in files.items()})
        adapter = storage.read(f"{folder}/{adapter_folders.CONFIG}") if is_adapter else None
        return Pin(adapter_folders.digest_with_base(own, adapter, folder, self), files)


@contextmanager
def temporary_sources(tracking_uri: str, allow_pickle: bool = False) -> Iterator[Sources]:
    """What is fetched from S3 or the registry is removed on the way out."""
    with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch:
        yield Sources(Path(scratch), tracking_uri, allow_pickle)


def _pin_data(source: str) -> Pin:
    if _is_on_hub(source):
        if "/" not in source:
            raise InputError(f"{source} is not a file or folder, nor a hub data set's owner/name. Check it.")
        from trimtab.store import hub

        revision = hub.dataset_revision(source)
        return Pin(digest([source, revision]), revision=revision)
    storage = storage_for(source)
    uris = storage.matching(source) or data_files(source, _visible(source))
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


def _pin_file(source: str) -> Pin:
    if not (uris := _declared(source)):
        raise InputError(f"{source}, in a scorer's `files`, is not there. Relative paths start at the config's folder.")
    files, shared = {uri: storage_for(uri).digest(uri) for uri in uris}, os.path.commonpath(uris)
    return Pin(digest([(os.path.relpath(uri, shared), sha) for uri, sha in files.items()]), files)


def _declared(source: str) -> list[str]:
    """Return the files that an entry of a scorer's `files` names. It is a file, a glob or a folder."""
    storage = storage_for(source)
    uris = storage.matching(source) or storage.files(source)
    return [uri for uri in uris if "/." not in uri.removeprefix(source) and "/__pycache__/" not in uri] or uris


def _loaded_from(folder: Path) -> list[str]:
    """Return the files that transformers may load from a model's folder."""
    paths = [path for path in folder.glob("[!._]*") if path.suffix in _MODEL_SUFFIXES and path.is_file()]
    return list(map(str, paths))


def _checked(uri: str, sha: str, path: Path) -> Path:
    if not path.is_file() or file_digest(path) != sha:
        raise InputError(f"{uri} has changed since the run pinned it. Restore it, or start a new run.")
    return path


def _is_on_hub(source: str) -> bool:
    return "://" not in source and not Path(source).is_absolute()


def _visible(folder: str) -> list[str]:
    """A folder's files, less those that tools keep for themselves."""
    below = {uri: uri.removeprefix(folder.rstrip("/")) for uri in storage_for(folder).files(folder)}
    return [uri for uri, path in below.items() if "/." not in path and "/_" not in path]


def _has_only_pickles(folder: Path) -> bool:
    return any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("*.safetensors"))


def _pickled(source: str) -> InputError:
    return InputError(f"{source} has no safetensors weights. If you trust its pickles, set allow_pickle: true.")
