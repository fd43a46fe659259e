"""Pin data and a scorer's code: find the files that a source names, hash them, and notice if they change."""

import ast
import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trimtab.config.suffixes import data_suffix
from trimtab.data.folders import data_files, files_below
from trimtab.errors import InputError
from trimtab.store.hashing import digest
from trimtab.store.storage import storage_for


@dataclass(frozen=True)
class Pin:
    digest: str
    files: dict[str, str] = field(default_factory=dict)  # SHA-256 by URI
    revision: str | None = None  # on the hub, or in the model registry


def pin_data(source: str) -> Pin:
    if is_on_hub(source):
        if "/" not in source:
            raise InputError(f"{source} is not a file or folder, nor a hub data set's owner/name. Check it.")
        from trimtab.store import hub

        revision = hub.dataset_revision(source)
        return Pin(digest([source, revision]), revision=revision)
    storage = storage_for(source)
    uris = storage.matching(source) or data_files(source, files_below(source))
    if not uris:
        raise InputError(f"{source}: no data file is there. Relative paths start at the config's folder.")
    files = {uri: storage.digest(uri) for uri in uris}
    return Pin(digest([(data_suffix(uri), sha) for uri, sha in files.items()]), files)


def pin_code(source: str) -> Pin:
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


def pin_file(source: str) -> Pin:
    if not (uris := declared_files(source)):
        raise InputError(f"{source}, in a scorer's `files`, is not there. Relative paths start at the config's folder.")
    files, shared = {uri: storage_for(uri).digest(uri) for uri in uris}, os.path.commonpath(uris)
    return Pin(digest([(os.path.relpath(uri, shared), sha) for uri, sha in files.items()]), files)


def declared_files(source: str) -> list[str]:
    """Return the files that an entry of a scorer's `files` names. It is a file, a glob or a folder."""
    storage = storage_for(source)
    uris = storage.matching(source) or storage.files(source)
    return [uri for uri in uris if "/." not in uri.removeprefix(source) and "/__pycache__/" not in uri] or uris


def is_on_hub(source: str) -> bool:
    return "://" not in source and not Path(source).is_absolute()


def visible_files(folder: str) -> list[str]:
    """A folder's files, less those that tools keep for themselves."""
    below = {uri: uri.removeprefix(folder.rstrip("/")) for uri in storage_for(folder).files(folder)}
    return [uri for uri, path in below.items() if "/." not in path and "/_" not in path]


def local_imports(scorer: str) -> list[str]:
    """Return the URIs of the modules in the scorer's folder that it imports, directly or through each other."""
    storage, (folder, _, name) = storage_for(scorer), scorer.rpartition("/")
    found, seen, waiting = [], {name}, [name]
    while waiting:
        path = waiting.pop()
        if (source := storage.read(f"{folder}/{path}")) is None:
            continue
        found.append(f"{folder}/{path}")
        new = {file for module in _imported(source, path) for file in _files_of(module)} - seen
        seen |= new
        waiting += new
    return sorted(uri for uri in found if uri != scorer)


def _imported(source: bytes, path: str) -> Iterator[list[str]]:
    """Yield the parts of each dotted name that may be a module, wherever in the file it is imported."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # loading the scorer reports it
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.split("/")[: -node.level] if node.level else []
            module = package + (node.module.split(".") if node.module else [])
            yield from ([*module, alias.name] if alias.name != "*" else module for alias in node.names)


def _files_of(module: list[str]) -> Iterator[str]:
    """Importing a module also runs the packages above it."""
    for depth in range(1, len(module) + 1):
        stem = "/".join(module[:depth])
        yield from (f"{stem}.py", f"{stem}/__init__.py")


class Watch:
    def __init__(self, listing: Callable[[], Iterable[str]]) -> None:
        self.listing = listing
        self.stamps = self._stamps()

    def require_unchanged(self) -> None:
        if changed := self.stamps.items() ^ self._stamps().items():
            raise InputError(
                f"{min(path for path, _ in changed)} was changed while the run was using it, so the work since then "
                "is not stored. Run again, and leave it alone until the run ends."
            )

    def _stamps(self) -> dict[str, tuple[int, ...]]:
        return {path: _stamp(path) for path in self.listing()}


def _stamp(path: str) -> tuple[int, ...]:
    """A program can set a file's mtime back, as `cp -p` does, but not its ctime."""
    try:
        status = Path(path).stat()
    except FileNotFoundError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
