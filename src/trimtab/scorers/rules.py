"""The scorers that apply a simple rule to a response: a phrase, a regular expression or a length."""

import re
from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator, Field, field_validator

from trimtab.config.locations import Text
from trimtab.config.scorers import Spec
from trimtab.errors import InputError
from trimtab.scorers.base import Completions, Scorer, Scores, quoted
from trimtab.worker import TimedOut, shared_worker

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers

SECONDS_A_RESPONSE = 10.0  # for a regular expression


class ContainsSpec(Spec):
    """1 if the response holds any of the phrases, in any letter case, else 0."""

    contains: Annotated[
        list[Text],
        Field(min_length=1),
        BeforeValidator(lambda one: [one] if isinstance(one, str) else one, json_schema_input_type=list[str] | str),
    ]

    def load(self, context: "Scorers") -> Scorer:
        wanted = [phrase.casefold() for phrase in self.contains]
        return lambda batch: Scores([float(any(p in text.casefold() for p in wanted)) for text in batch.responses])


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
            return float(shared_worker.call(_is_found, self.regex, response, timeout=SECONDS_A_RESPONSE))
        except TimedOut:
            raise InputError(
                f"The regex {self.regex!r} took over {SECONDS_A_RESPONSE:g} s on {quoted(response)}. "
                "Rewrite it without nested repeats, such as (a+)+."
            ) from None


def _is_found(pattern: str, text: str) -> bool:
    return bool(re.search(pattern, text))


class LengthSpec(Spec):
    """0 up to this many tokens, then falling to -1 at `generation.max_new_tokens`, as in DAPO (Yu et al. 2025)."""

    length: int = Field(ge=0, strict=True)

    def load(self, context: "Scorers") -> Scorer:
        return self._score

    def needs_tokens(self, context: "Scorers") -> bool:
        return True

    def _score(self, batch: Completions) -> Scores:
        if batch.ids is None or batch.max_new_tokens is None:
            raise InputError("The length scorer counts sampled tokens, so it cannot score text from a file. Remove it.")
        lengths = [max(each.turn_tokens) for each in batch.episodes] if batch.episodes else map(len, batch.ids)
        return Scores([length_penalty(tokens, self.length, batch.max_new_tokens) for tokens in lengths])


def length_penalty(tokens: int, free: int, limit: int) -> float:
    if tokens <= free:
        return 0.0
    return -1.0 if tokens >= limit else (free - tokens) / (limit - free)
