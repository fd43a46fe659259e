"""Import a user's scorer from its file or module."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from trimtab.errors import InputError
from trimtab.scorers.faults import STOPS, describe, traceback_of
from trimtab.scorers.timeouts import time_limit
from trimtab.store.hashing import digest

if TYPE_CHECKING:
    from trimtab.data.sources import Code

# What this process has imported scorers from. It may outlive a run, as in a notebook or a sweep.
_digests: dict[str, str] = {}
_helper_folders: dict[str, Path] = {}  # by the helper's top-level name
_added_folders: list[str] = []


def import_function(source: str, code: "Code", timeout: float | None) -> Callable[..., Any]:
    """`source` is file.py:name or module:name."""
    (where, _, name), file = source.rpartition(":"), code.file
    _forget_outdated(code)
    try:
        with time_limit(timeout):
            module = _import_file(file, file.read_bytes()) if where.endswith(".py") else importlib.import_module(where)
    except STOPS:
        raise
    except BaseException as error:
        raise InputError(f"{where} failed to import: it {describe(error)}. Mend it.{traceback_of(error)}") from error
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{where} has no function {name}. Define {name}(prompts, responses) there.")
    return function


def _forget_outdated(code: "Code") -> None:
    """Make Python import again what it has kept from other files than the pinned ones."""
    folder, changed = code.file.parent, any(_digests.get(name, new) != new for name, new in code.digests.items())
    _digests.update(code.digests)
    if changed:
        _import_file.cache_clear()
    for name in {helper.relative_to(folder).parts[0].removesuffix(".py") for helper in code.helpers}:
        earlier = _helper_folders.get(name)
        if earlier and (changed or earlier != folder):
            for module in [module for module in sys.modules if module.partition(".")[0] == name]:
                del sys.modules[module]
        if name not in sys.modules:
            _helper_folders[name] = folder
    for helper in code.helpers:
        with suppress(OSError):  # bytecode goes by its source's size and time, not its content
            Path(importlib.util.cache_from_source(str(helper))).unlink()
    importlib.invalidate_caches()


@cache
def _import_file(file: Path, code: bytes) -> ModuleType:
    """Run each version of a file once. pickle refuses a function whose module has been imported again."""
    _add_to_path(str(file.parent))
    spec = importlib.util.spec_from_file_location(_module_name(file, code), file)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # From the source itself: cached bytecode goes by the file's size and time, not its content.
        exec(compile(code, file, "exec"), vars(module))
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


def _add_to_path(folder: str) -> None:
    """The files beside a scorer come after installed modules, and before those beside earlier scorers."""
    if folder in _added_folders or folder not in sys.path:
        _added_folders[:] = dict.fromkeys([folder, *_added_folders])
        sys.path[:] = [entry for entry in sys.path if entry not in _added_folders] + _added_folders


def _module_name(file: Path, code: bytes) -> str:
    """Return the file's own name, by which a spawned worker can import it, unless another module has that name."""
    if file.stem.isidentifier() and file.stem not in sys.modules:
        found = importlib.util.find_spec(file.stem)
        if found and found.origin == str(file):
            return file.stem
    return f"_scorer_{digest([str(file), code.hex()])[:16]}"
