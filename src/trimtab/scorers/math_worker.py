"""Compare answers with math-verify, in a process of its own, which runs this file.

Its own timeouts need the main thread, and cannot stop the arithmetic of an answer such as 9^{9^{9^9}}. Here the kernel
ends the process instead, and the next answer starts a new one.
"""

import json
import logging
import re
import signal
import subprocess
import sys
import weakref
from typing import Any

SECONDS_AN_ANSWER = 10

log = logging.getLogger(__name__)


class MathVerifier:
    def __init__(self) -> None:
        self._worker: subprocess.Popen[str] | None = None

    def equal(self, given: str, right: str) -> bool:
        worker = self._worker = self._worker or self._start()
        assert worker.stdin and worker.stdout
        print(json.dumps([given, right, SECONDS_AN_ANSWER]), file=worker.stdin, flush=True)
        if reply := worker.stdout.readline():
            return json.loads(reply)
        log.warning("math-verify could not check %.200r within %d s, so it counts as wrong.", given, SECONDS_AN_ANSWER)
        _stop(worker)
        self._worker = None
        return False

    def _start(self) -> "subprocess.Popen[str]":
        # Without -P, this folder's http.py and regex.py would hide the libraries of those names.
        command = [sys.executable, "-P", __file__]
        # In a session of its own, it outlives a Ctrl-C for as long as training takes to save a checkpoint.
        worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        weakref.finalize(self, _stop, worker)
        if not (worker.stdout and worker.stdout.readline()):
            raise RuntimeError("math-verify did not start. Its error is above.")
        return worker


def _stop(worker: "subprocess.Popen[str]") -> None:
    with worker:
        worker.kill()


def _serve() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    from math_verify import parse, verify

    def parsed(text: str) -> list[Any]:
        is_prose = re.search(r"(?<!\\)\$|\\[(\[]|(?<![\\{\w])[A-Za-z]{3}", text)
        return (is_prose and parse(text, parsing_timeout=None)) or parse(f"\\boxed{{{text}}}", parsing_timeout=None)

    logging.disable()  # it warns that its own timeouts are off
    parsed("1")  # the first answer loads the grammar
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        given, right, seconds = json.loads(line)
        signal.alarm(seconds)
        equal = verify(parsed(right), parsed(given), timeout_seconds=None)
        signal.alarm(0)
        print(json.dumps(bool(equal)), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
