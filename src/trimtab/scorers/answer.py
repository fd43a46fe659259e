"""Score by whether a response's final answer equals a column of its prompt's row."""

import logging
import math
import re
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from trimtab.config.locations import Text
from trimtab.config.scorers import Spec
from trimtab.errors import InputError
from trimtab.scorers.base import Completions, Scorer, Scores, cells_of, quoted
from trimtab.scorers.final_answer import last_line, marked_answer, matches_exactly
from trimtab.worker import Fault, shared_worker

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers

log = logging.getLogger(__name__)

SECONDS_AN_ANSWER = 10  # for math-verify


class AnswerSpec(Spec):
    """1 if the final answer is right, else 0. It does not apply to a row whose cell is empty."""

    answer: Text
    match: Literal["exact", "math"] = "exact"

    def load(self, context: "Scorers") -> Scorer:
        return self._score

    @property
    def checks_answers(self) -> bool:
        return True

    def needed_columns(self, context: "Scorers") -> set[str]:
        return {self.answer}

    def try_on(self, context: "Scorers", batch: Completions) -> Scores:
        return self.load(context)(batch)

    def _score(self, batch: Completions) -> Scores:
        matches, scores = _matches_as_math if self.match == "math" else matches_exactly, []
        for response, cell in zip(batch.answers, cells_of(batch, self.answer, "`answer`"), strict=True):
            accepted = self._right_answers(cell)
            scores.append(float(any(matches(response, right) for right in accepted)) if accepted else math.nan)
        return Scores(scores)

    def _right_answers(self, cell: Any) -> list[str]:
        """A cell holds an answer, a worked solution that marks its answer, or a list of either."""
        if isinstance(cell, list):
            return [right for each in cell for right in self._right_answers(each)]
        if isinstance(cell, dict):
            raise InputError(f"The column {self.answer!r} holds {quoted(cell)}. Give it a text, a number or a list.")
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return []
        marked = marked_answer(str(cell))
        right = (marked.text if marked else str(cell)).strip()
        return [right] if right else []


def _matches_as_math(response: str, right: str) -> bool:
    """math-verify's own timeouts cannot stop the arithmetic of an answer such as 9^{9^{9^9}}, so a worker runs it."""
    marked = marked_answer(response)
    if not (given := marked.text if marked else last_line(response)).strip():
        return False
    given = f"\\boxed{{{given}}}" if marked and marked.boxed else given
    shared_worker.call(_load_math_verify)
    try:
        return shared_worker.call(_verify, given, right, timeout=SECONDS_AN_ANSWER)
    except Fault as fault:
        log.warning("math-verify %s on %.200r, so that answer counts as wrong.", fault.what, given)
        return False


@cache
def _load_math_verify() -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off
    _verify("1", "1")


def _verify(given: str, right: str) -> bool:
    from math_verify import parse, verify

    def parsed(text: str) -> list[Any]:
        is_prose = re.search(r"(?<!\\)\$|\\[(\[]|(?<![\\{\w])[A-Za-z]{3}", text)
        return (is_prose and parse(text, parsing_timeout=None)) or parse(f"\\boxed{{{text}}}", parsing_timeout=None)

    return bool(verify(parsed(right), parsed(given), timeout_seconds=None))
