"""Pin data and a scorer's code: find the files that a source names, hash them, and notice if they change."""

import ast
import importlib.util
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from trimtab.config.locations import DATA_SUFFIXES, data_suffix
from trimtab.errors import InputError
from trimtab.store.hashing import digest
from trimtab.store.storage import storage_for

log = logging.getLogger(__name__)

# What `save_to_disk`, the hub and Excel keep beside the rows.
_NOT_DATA = re.compile(
    r"(state|dataset_dict|dataset_infos?)\.json|cache-\w+\.arrow|(readme|licen[cs]e)\.txt|~\$.*", re.IGNORECASE
)
_HELD_OUT = "test|validation|valid|val|dev|eval"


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
    uris = storage.matching(source) or data_files(source, visible_files(source))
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


def data_files(folder: str, uris: list[str]) -> list[str]:
    """Return the files to read. A test or validation split beside other data is left out, with a warning."""
    paths = {uri: uri.removeprefix(folder.rstrip("/")).lower() for uri in uris if _is_data(uri)}
    exported = {path.partition(".")[0] for path in paths.values() if data_suffix(path) != ".xlsx"}
    copies = [uri for uri, path in paths.items() if data_suffix(path) == ".xlsx" and path.partition(".")[0] in exported]
    held_out = held_out_splits(paths)
    if copies:
        log.warning("%s is not read, since the folder has a file of the same name in another format.", copies[0])
    if held_out:
        log.warning(
            "%s is a test or validation split, so it is not read%s. To test on it, name it in data.validation.",
            held_out[0],
            f", nor are {len(held_out) - 1} more such files" if held_out[1:] else "",
        )
    return [uri for uri in paths if uri not in copies and uri not in held_out]


def held_out_splits(paths: dict[str, str]) -> list[str]:
    """Return the URIs of the test and validation splits that lie beside other data, given each one's own path.

    Beside a `train` split, the word alone marks one. Otherwise it must end the name, so `dev-team.csv` is data.
    """
    if training := [uri for uri, path in paths.items() if re.search(r"(?<![a-z])train(ing)?(?![a-z])", path)]:
        mark = rf"(?<![a-z])({_HELD_OUT})(?![a-z])"
    else:
        mark = rf"(?<![a-z])({_HELD_OUT})([-_]\d+-of-\d+[^/]*)?[./]"
    found = [uri for uri, path in paths.items() if uri not in training and re.search(mark, path)]
    return found if len(found) < len(paths) else []


def _is_data(uri: str) -> bool:
    return data_suffix(uri) in DATA_SUFFIXES and not _NOT_DATA.fullmatch(PurePosixPath(uri).name)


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
