"""Import a function or a class from a user's file. This happens in a worker."""

import importlib
import importlib.util
import sys
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from trimtab.errors import InputError


class UserCode(NamedTuple):
    source: str  # file.py:name or module:name
    file: Path
    helpers: tuple[Path, ...]  # the files beside it that it imports

    def load(self) -> Any:
        where, _, name = self.source.rpartition(":")
        module = _import_file(self.file, self.helpers) if where.endswith(".py") else importlib.import_module(where)
        if not hasattr(module, name):
            raise InputError(f"{where} has no function {name}. Define it there, or mend the name.")
        return getattr(module, name)


@cache
def _import_file(file: Path, helpers: tuple[Path, ...]) -> ModuleType:
    if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):  # another file has imported it
        return sys.modules[file.stem]
    # Cached bytecode goes by a source's size and time, so it can be stale after a quick edit.
    for helper in helpers:
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(helper))).unlink()
    sys.path.append(str(file.parent))
    # A process pool imports the file by its own name, which it gets unless another module has that name.
    found = file.stem.isidentifier() and importlib.util.find_spec(file.stem)
    is_free = found and found.origin == str(file)
    module = ModuleType(file.stem if is_free else f"_file_{zlib.crc32(file.name.encode())}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module
