"""Pin what a config names to its content once, when a run starts. Every stage then gets those same bytes.

A stage reads a private copy of a data file. Local models are too large to copy, and a scorer may look for files beside
its own, so those are read where they lie, and watched.
"""

import json
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.config.locations import Kind
from trimtab.config.sources import Source
from trimtab.data import adapter_folders
from trimtab.data.adapter_folders import WEIGHTS, Base
from trimtab.data.pins import Pin, Watch, declared_files, is_on_hub, pin_code, pin_data, pin_file, visible_files
from trimtab.data.prepared import Transform
from trimtab.data.snapshots import Snapshot
from trimtab.errors import InputError
from trimtab.registry.client import Registry
from trimtab.registry.ledger import Blame, Ledger
from trimtab.store.artifacts import Artifact, Store
from trimtab.store.hashing import digest, file_digest
from trimtab.store.storage import storage_for
from trimtab.tracking.production import Production
from trimtab.user_code import UserCode

START_PIN = "start"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".heads")
_MODEL_SUFFIXES = (".json", ".txt", ".jinja", ".model", ".tiktoken", *_WEIGHT_SUFFIXES)


class DataFile(NamedTuple):
    name: str
    path: Path | None  # None for a hub data set
    revision: str | None = None
    is_prepared: bool = False  # see prepared.py
    source: Source | None = None


class Start(NamedTuple):
    """What a run with `start: champion` goes on from, as it was when the run began."""

    digest: str
    name: str  # of the registered model
    store: str
    version: int  # 0 if it starts from `model`
    blamed: dict[str, Blame]  # the versions whose new rows are set aside
    reward: str | None  # the URI of that version's reward model, if this run's can go on from it

    @property
    def champion(self) -> str | None:
        return f"models:/{self.name}/{self.version}" if self.version else None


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
                "data": pin_data,
                "model": self._pin_model,
                "code": pin_code,
                "file": pin_file,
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

    def pin_traces(self, role: str, source: Source, may_be_absent: bool = False) -> Pin:
        """Take a snapshot. Without a store, as in `validate`, it lasts only as long as the scratch folder."""
        if (name := pin_name(role, source)) not in self.pins:
            store = self.store or Store(str(self.scratch / "store"))
            snapshot = Snapshot(
                role, source, Production(self.tracking_uri, source, may_be_absent), self.transform(source)
            )
            code = self.digest("code", source.transform) if source.transform else None
            self.pins[name] = asdict(snapshot.take(store, self.scratch, code))
        return Pin(**self.pins[name])

    def snapshot(self, role: str, source: Source) -> DataFile:
        [(uri, sha)] = self.pin_traces(role, source).files.items()
        return DataFile(f"the traces of {source.traces}", self._copy(uri, sha), is_prepared=True)

    def transform(self, source: Source) -> Transform | None:
        return Transform(self.user_code(source.transform)) if source.transform else None

    @property
    def start(self) -> Start | None:
        return Start(**self.pins[START_PIN]) if START_PIN in self.pins else None

    @cached_property
    def ledger(self) -> Ledger | None:
        if not (start := self.start):
            return None
        return Ledger.read(Registry(self.tracking_uri, start.name), Store(start.store), start.version, start.blamed)

    def user_code(self, source: str, declared: Sequence[str] = ()) -> UserCode:
        code = self.code(source, declared)
        return UserCode(source, code.file, tuple(code.helpers))

    def code(self, source: str, declared: Sequence[str] = ()) -> Code:
        """Return a scorer's file. Those that it imports or has declared lie at the same paths from it as ever."""
        for each in declared:
            self._scorer_files(f"file {each}", self.pin("file", each).files, partial(declared_files, each))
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
            return self.with_base(self._own_files(source, weights=True), weights)
        return folder

    def with_base(self, folder: Path, weights: bool = True, base: Path | None = None) -> Path:
        """Return a whole model's folder, given that or an adapter's. `base` stands in for the model that it names."""
        if not adapter_folders.is_adapter(folder):
            return folder
        joined = self.scratch / f"adapted-{digest([str(folder), weights])[:16]}"
        if not joined.exists():
            if not (folder / WEIGHTS).exists():
                raise InputError(f"The adapter {folder} has no {WEIGHTS}. Save it again with peft, as safetensors.")
            adapter_folders.link(base or self._base_of(folder, weights), folder.resolve(), joined)
        return joined

    def as_base(self, source: str) -> Base:
        """Return what an adapter records of the model that it is tuned from."""
        pin = self.pin("model", source)
        if source.startswith("models:/"):
            name = source.removeprefix("models:/").replace("@", "/").split("/")[0]
            return Base(f"models:/{name}/{pin.revision}", None, pin.digest)
        return Base(source.partition("@")[0], pin.revision, None) if pin.revision else Base(source, None, pin.digest)

    def digests_beneath(self, source: str) -> list[str]:
        """Return a model's digest and, if it is an adapter, those of the models that it needs in turn."""
        adapters = adapter_folders.adapters_in(self.model(source, weights=False))
        return [self.digest("model", source), *filter(None, map(adapter_folders.recorded_base_digest, adapters))]

    def _base_of(self, adapter: Path, weights: bool) -> Path:
        base = adapter_folders.base_source((adapter / adapter_folders.CONFIG).read_bytes(), str(adapter))
        wanted = adapter_folders.recorded_base_digest(adapter)
        with adapter_folders.naming_base(adapter, base):
            if wanted and self.digest("model", base) != wanted:
                raise InputError("It has changed since the adapter was tuned.")
            return self.model(base, weights)

    def _digest_with_base(self, own: str, adapter_config: bytes | None, source: str) -> str:
        """An adapter's digest changes with its base model too."""
        if adapter_config is None:
            return own
        base = adapter_folders.base_source(adapter_config, source)
        with adapter_folders.naming_base(source, base):
            return digest([own, self.digest("model", base)])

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
        if is_on_hub(source):
            from trimtab.store import hub  # its imports are slow, and local files need none of them

            model_digest, commit = hub.pin_model(source, self.store)
            adapter = hub.adapter_config(source, commit)
            return Pin(self._digest_with_base(model_digest, adapter, source), revision=commit)
        if artifact := Artifact.at(source):
            return Pin(artifact.digest)
        storage, folder = storage_for(source), source.rstrip("/")
        uris = [uri for uri in visible_files(folder) if uri.endswith(_MODEL_SUFFIXES)]
        is_adapter = adapter_folders.holds_adapter([uri.removeprefix(f"{folder}/") for uri in uris])
        if f"{folder}/config.json" not in uris and not is_adapter:
            raise InputError(f"{source} is not a model's folder: it has no config.json. Check the path.")
        files = {uri: storage.digest(uri) for uri in uris}
        own = digest({uri.removeprefix(folder): sha for uri, sha in files.items()})
        adapter = storage.read(f"{folder}/{adapter_folders.CONFIG}") if is_adapter else None
        return Pin(self._digest_with_base(own, adapter, folder), files)


def pin_name(role: str, source: Source) -> str:
    """Return the name under which a source's pin is kept."""
    if source.path:
        return f"data {source.path}"
    return f"traces {json.dumps([role, source.traces, source.assessment, source.expectation, source.transform])}"


@contextmanager
def temporary_sources(tracking_uri: str, allow_pickle: bool = False) -> Iterator[Sources]:
    """What is fetched from S3 or the registry is removed on the way out."""
    with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch:
        yield Sources(Path(scratch), tracking_uri, allow_pickle)


def _loaded_from(folder: Path) -> list[str]:
    """Return the files that transformers may load from a model's folder."""
    paths = [path for path in folder.glob("[!._]*") if path.suffix in _MODEL_SUFFIXES and path.is_file()]
    return list(map(str, paths))


def _checked(uri: str, sha: str, path: Path) -> Path:
    if not path.is_file() or file_digest(path) != sha:
        raise InputError(f"{uri} has changed since the run pinned it. Restore it, or start a new run.")
    return path


def _has_only_pickles(folder: Path) -> bool:
    return any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("*.safetensors"))


def _pickled(source: str) -> InputError:
    return InputError(f"{source} has no safetensors weights. If you trust its pickles, set allow_pickle: true.")
