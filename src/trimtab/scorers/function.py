"""Score with a function in a user's file. It runs in a worker, so that its faults cannot harm the run."""

import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from trimtab.config.locations import FileSource, FunctionSource
from trimtab.config.scorers import Spec
from trimtab.errors import InputError
from trimtab.scorers.base import Completions, Scorer, Scores, quoted
from trimtab.scorers.calling import Needs, Reference
from trimtab.worker import Fault, TimedOut, Worker

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers

SEARCH_SECONDS = 30.0  # for the response at fault


class FunctionSpec(Spec):
    unhashed = ("timeout",)
    reads_conversations = True

    function: FunctionSource
    files: tuple[FileSource, ...] = ()  # the other files that it reads
    timeout: float | None = Field(600.0, gt=0, le=1e6)  # seconds for the import, and for each call

    def load(self, context: "Scorers") -> Scorer:
        worker, function, _ = self._imported(context)

        def score(batch: Completions) -> Scores:
            try:
                return worker.call(function.score, batch, timeout=self.timeout)
            except TimedOut as fault:
                raise self._explained(fault, batch, fault.texts, "Mend it, or raise its `timeout`") from None
            except Fault as fault:
                at_fault = _failing_alone(worker, function, batch, fault)
                raise self._explained(fault, batch, at_fault, "Mend it; it must take any text") from None
            finally:
                context.sources.require_unchanged()

        return score

    def check(self, context: "Scorers") -> None:
        self._imported(context)

    def needed_columns(self, context: "Scorers") -> set[str]:
        return self._imported(context)[2].columns

    def needs_tokens(self, context: "Scorers") -> bool:
        return self._imported(context)[2].tokens

    def try_on(self, context: "Scorers", batch: Completions) -> Scores:
        return self.load(context)(batch)

    def _imported(self, context: "Scorers") -> tuple[Worker, Reference, Needs]:
        code = context.sources.code(self.function, self.files)
        worker = _worker_for(code.file, frozenset(code.digests.items()))
        function = Reference(context.sources.user_code(self.function, self.files), context.template)
        try:
            return worker, function, worker.call(function.needs, timeout=self.timeout)
        except Fault as fault:
            where = self.function.rpartition(":")[0]
            raise InputError(f"{where} failed to import: it {fault.what}. Mend it.{fault.lines}") from None

    def _explained(self, fault: Fault, batch: Completions, suspects: tuple[str, ...], remedy: str) -> InputError:
        if at_fault := [text for text in suspects if text in batch.responses]:
            place = f"the response {quoted(at_fault[0])}"
        else:
            place = f"{len(batch.responses)} responses, the first of which is {quoted(batch.responses[0])}"
        return InputError(f"The scorer {self.function} {fault.what} on {place}. {remedy}.{fault.lines}")


@lru_cache(maxsize=8)
def _worker_for(file: Path, digests: frozenset[tuple[str, str]]) -> Worker:
    """All stages and all functions share one worker for each version of a file, so a model in it is loaded once."""
    worker = Worker()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized() and torch.cuda.current_device():
        worker.call(torch.cuda.set_device, torch.cuda.current_device())  # "cuda" then means this rank's GPU there too
    return worker


def _failing_alone(worker: Worker, function: Reference, batch: Completions, fault: Fault) -> tuple[str, ...]:
    """Return the first response that, scored alone, fails at the same line. There may be none."""
    deadline = time.monotonic() + SEARCH_SECONDS
    for row, response in enumerate(batch.responses):
        if (left := deadline - time.monotonic()) <= 0:
            break
        alone: dict[str, Any] = {name: [rows[row]] for name, rows in vars(batch).items() if isinstance(rows, list)}
        try:
            with suppress(InputError):
                worker.call(function.score, replace(batch, **alone), timeout=left)
        except Fault as again:
            if type(again) is Fault and again.lines == fault.lines:
                return (response,)
    return ()
