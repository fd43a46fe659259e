"""Score by whether a response matches a regular expression."""

import re
from typing import TYPE_CHECKING

from pydantic import field_validator

from trimtab.config.locations import Text
from trimtab.errors import InputError
from trimtab.scorers.base import Scorer, Scores
from trimtab.scorers.checks import quoted
from trimtab.scorers.spec import Spec
from trimtab.scorers.timeouts import TimedOut, time_limit

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers

SECONDS_A_RESPONSE = 10.0


class RegexSpec(Spec):
    """1 if `re.search` finds the pattern in the response, reasoning included, else 0."""

    regex: Text

    @field_validator("regex")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    def load(self, context: "Scorers") -> Scorer:
        return lambda batch: Scores([self._score(response) for response in batch.responses])

    def _score(self, response: str) -> float:
        try:
            with time_limit(SECONDS_A_RESPONSE):
                return float(bool(re.search(self.regex, response)))
        except TimedOut:
            raise InputError(
                f"The regex {self.regex!r} took over {SECONDS_A_RESPONSE:g} s on {quoted(response)}. "
                "Rewrite it without nested repeats, such as (a+)+."
            ) from None
