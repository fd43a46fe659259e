"""Score with a Python function of the user's, and keep its faults from harming the run."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from pydantic import Field

from trimtab.config.locations import FileSource, FunctionSource
from trimtab.errors import InputError
from trimtab.scorers.base import Completions, Scorer, Scores
from trimtab.scorers.calling import Caller
from trimtab.scorers.checks import MAX_SCORE, quoted
from trimtab.scorers.containment import contained
from trimtab.scorers.event_loop import wait_for
from trimtab.scorers.faults import STOPS, describe, traceback_of, users_frames, values_in_use
from trimtab.scorers.importing import import_function
from trimtab.scorers.spec import Spec
from trimtab.scorers.stopping import stoppable
from trimtab.scorers.timeouts import TimedOut, time_limit

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers

SEARCH_SECONDS = 30.0  # for the response at fault


class FunctionSpec(Spec):
    unhashed = ("timeout",)

    function: FunctionSource
    # The other files that it reads. Without any, its digest stays as it was before this setting.
    files: tuple[FileSource, ...] = Field((), exclude_if=lambda files: not files)
    timeout: float | None = Field(600.0, gt=0, le=1e6)  # seconds for the import, and for each call

    def load(self, context: "Scorers") -> Scorer:
        scorer = contained()(stoppable(FunctionScorer(self._caller(context), self.timeout)))

        def on_pinned_files(batch: Completions) -> Scores:
            try:
                return scorer(batch)
            finally:
                context.sources.require_unchanged()

        return on_pinned_files

    def check(self, context: "Scorers") -> None:
        self._caller(context)

    def needed_columns(self, context: "Scorers") -> set[str]:
        return self._caller(context).needed_columns

    def needs_tokens(self, context: "Scorers") -> bool:
        return self._caller(context).needs_tokens

    def try_on(self, context: "Scorers", batch: Completions) -> Scores:
        return self.load(context)(batch)

    def _caller(self, context: "Scorers") -> Caller:
        code = context.sources.code(self.function, self.files)
        with contained():
            return Caller(import_function(self.function, code, self.timeout), self.function, context.template)


def users_function(function: Callable[..., Any], name: str, template: str) -> Scorer:
    """Wrap a function that was passed in Python. Its caller is at hand, so it has no time limit."""
    return FunctionScorer(Caller(function, name, template), timeout=None)


@dataclass(frozen=True)
class FunctionScorer:
    caller: Caller
    timeout: float | None

    def __call__(self, batch: Completions) -> Scores:
        call, name, count = self.caller.bind(batch), self.caller.name, len(batch.responses)
        try:
            with time_limit(self.timeout):
                returned = _result(call, count)
        except TimedOut as error:
            in_hand = [value for value in values_in_use(error) if isinstance(value, str) and value in batch.responses]
            raise InputError(
                f"The scorer {name} ran for over {self.timeout:g} s{_place(batch, in_hand)}. "
                f"Mend it, or raise its `timeout`.{traceback_of(error)}"
            ) from error
        except STOPS:
            raise
        except BaseException as error:
            raise InputError(
                f"The scorer {name} {describe(error)}{_place(batch, self._failing_alone(batch, error))}. "
                f"Mend it; it must take any text.{traceback_of(error)}"
            ) from error
        if not isinstance(returned, list):
            raise InputError(f"The scorer {name} must return a list of numbers, but gave {_shown(returned)}.")
        if len(returned) != count:
            raise InputError(f"The scorer {name} gave {len(returned)} scores for {count} responses. Return one each.")
        return Scores([self._number(*pair) for pair in zip(returned, batch.responses, strict=True)])

    def _number(self, score: Any, response: str) -> float:
        if score is None:
            return math.nan
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            number = float(score)
            if abs(number) <= MAX_SCORE or (math.isnan(number) and self.caller.by_keyword):  # TRL reads NaN as None
                return number
        raise InputError(
            f"The scorer {self.caller.name} gave {_shown(score)} for {quoted(response)}. "
            f"Return finite numbers only, within ±{MAX_SCORE:g}, or None where it does not apply."
        )

    def _failing_alone(self, batch: Completions, error: BaseException) -> list[str]:
        """Return the first response that, scored alone, fails in the same way at the same line. There may be none."""
        with suppress(TimedOut), time_limit(SEARCH_SECONDS):
            for row, response in enumerate(batch.responses):
                try:
                    _result(self.caller.bind(_only(batch, row)), 1)
                except TimedOut:
                    break
                except STOPS:
                    raise
                except BaseException as again:
                    if type(again) is type(error) and users_frames(again) == users_frames(error):
                        return [response]
        return []


def _result(call: Callable[[], Any], count: int) -> Any:
    """Return what the function gives: as a list, if it is any ordered collection."""
    returned = call()
    if inspect.isawaitable(returned):
        returned = wait_for(returned)
    if isinstance(returned, Iterator):
        return list(islice(returned, count + 1))  # it may be endless
    is_ordered = isinstance(returned, Iterable) and not isinstance(returned, Mapping | Set | str | bytes)
    return list(returned) if is_ordered else returned


def _only(batch: Completions, row: int) -> Completions:
    fields: dict[str, Any] = {name: [rows[row]] for name, rows in vars(batch).items() if isinstance(rows, list)}
    return replace(batch, **fields)


def _place(batch: Completions, at_fault: list[str]) -> str:
    if at_fault:
        return f" on the response {quoted(at_fault[0])}"
    return f" on {len(batch.responses)} responses, the first of which is {quoted(batch.responses[0])}"


def _shown(value: Any) -> str:
    is_huge = isinstance(value, int) and value.bit_length() > 1000  # Python refuses to print the longest
    return "a number of hundreds of digits" if is_huge else quoted(value)
