"""The releases that the current code must stay compatible with, and a process that runs one of them.

That process imports this module before it puts the release on its path, so trimtab must not be imported here.
"""

import contextlib
import gc
import io
import multiprocessing
import os
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch


class Release(NamedTuple):
    commit: str
    config_version: int
    artifact_format: int
    lacks: tuple[str, ...] = ()  # the cases that it cannot run


RELEASES = [
    Release("4615f4e", config_version=1, artifact_format=1, lacks=("chat", "sft", "adapter")),  # the first store
    Release("4552bf8", config_version=1, artifact_format=1),  # the store with a log of champions
]


class ReleaseProcess:
    """One process that does all of a release's work, since importing torch takes many seconds."""

    def __init__(self, tree):
        self.tree = tree  # the release's files
        spawn = multiprocessing.get_context("spawn")
        self.executor = ProcessPoolExecutor(1, spawn, initializer=_put_first_on_path, initargs=[tree / "src"])

    def call(self, function, *arguments):
        """Call a function there, with this process's environment variables, and return its result."""
        return self.executor.submit(_call, self.tree, dict(os.environ), function, arguments).result()

    def trimtab(self, *words):
        """Run the release's `trimtab` command."""
        return self._command(_command, words)

    def close(self):
        self.executor.shutdown(cancel_futures=True)

    def _command(self, function, words, *arguments):
        from tests.project import Ended  # It imports the current trimtab.

        return Ended(*self.call(function, [str(word) for word in words], *arguments))


def _put_first_on_path(folder):
    sys.path.insert(0, str(folder))


def _call(tree, environment, function, arguments):
    gc.freeze()  # Each stage ends with a garbage collection, which would walk all that was imported.
    with patch.dict(os.environ, environment, clear=True):
        result = function(*arguments)
    files = [Path(module.__file__) for name, module in list(sys.modules.items()) if name.split(".")[0] == "trimtab"]
    assert files and all(file.is_relative_to(tree) for file in files), f"This is not the release's code: {files}"
    return result


def _command(words):
    out, err = io.StringIO(), io.StringIO()
    with patch("sys.argv", ["trimtab", *words]), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            runpy.run_module("trimtab", run_name="__main__")
        except SystemExit as end:
            return end.code, out.getvalue(), err.getvalue()
