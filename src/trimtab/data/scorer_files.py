"""Find the local files that a scorer imports, without running it."""

import ast
from collections.abc import Iterator

from trimtab.store.storage import storage_for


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
