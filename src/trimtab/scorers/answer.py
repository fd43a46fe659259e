"""Score by whether a response's final answer equals a column of its prompt's row."""

import importlib.util
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from trimtab.config.locations import Text
from trimtab.errors import InputError
from trimtab.scorers.base import Completions, Scorer, Scores
from trimtab.scorers.checks import cells_of, quoted
from trimtab.scorers.final_answer import last_line, marked_answer, matches_exactly
from trimtab.scorers.math_worker import MathVerifier
from trimtab.scorers.spec import Spec

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers


class AnswerSpec(Spec):
    """1 if the final answer is right, else 0. It does not apply to a row whose cell is empty."""

    answer: Text
    match: Literal["exact", "math"] = "exact"

    def load(self, context: "Scorers") -> Scorer:
        self.check(context)
        matches = partial(_matches_as_math, MathVerifier()) if self.match == "math" else matches_exactly
        return partial(self._score, matches)

    def check(self, context: "Scorers") -> None:
        if self.match == "math" and not importlib.util.find_spec("math_verify"):
            raise InputError("`match: math` needs a package that is missing. Run `pip install math-verify`.")

    @property
    def checks_answers(self) -> bool:
        return True

    def needed_columns(self, context: "Scorers") -> set[str]:
        return {self.answer}

    def try_on(self, context: "Scorers", batch: Completions) -> Scores:
        return self.load(context)(batch)

    def _score(self, matches: Callable[[str, str], bool], batch: Completions) -> Scores:
        scores = []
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


def _matches_as_math(verifier: MathVerifier, response: str, right: str) -> bool:
    marked = marked_answer(response)
    given = marked.text if marked else last_line(response)
    return bool(given.strip()) and verifier.equal(f"\\boxed{{{given}}}" if marked and marked.boxed else given, right)
