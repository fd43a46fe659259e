"""Import a user's scorer from its file or module."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from trimtab.errors import InputError
from trimtab.scorers.faults import USERS_FAULTS, describe, traceback_of
from trimtab.store.hashing import digest


def import_function(source: str, file: Path) -> Callable[..., Any]:
    """`source` is file.py:name or module:name."""
    where, _, name = source.rpartition(":")
    try:
        module = _import_file(file, file.read_bytes()) if where.endswith(".py") else importlib.import_module(where)
    except USERS_FAULTS as error:
        raise InputError(f"{where} failed to import: it {describe(error)}. Mend it.{traceback_of(error)}") from error
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{where} has no function {name}. Define {name}(prompts, responses) there.")
    return function


@cache
def _import_file(file: Path, code: bytes) -> ModuleType:
    """Run each version of a file once. pickle refuses a function whose module has been imported again."""
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # for the files beside it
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


def _module_name(file: Path, code: bytes) -> str:
    """Return the file's own name, by which a spawned worker can import it, unless another module has that name."""
    if file.stem.isidentifier() and file.stem not in sys.modules:
        found = importlib.util.find_spec(file.stem)
        if found and found.origin == str(file):
            return file.stem
    return f"_scorer_{digest([str(file), code.hex()])[:16]}"
