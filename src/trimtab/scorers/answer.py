"""Score by whether a response's final answer equals a column of its prompt's row."""

import math
import re
from typing import TYPE_CHECKING, Any, Literal

from trimtab.config.locations import Text
from trimtab.config.scorers import Spec
from trimtab.data.content import as_text
from trimtab.errors import InputError
from trimtab.scorers.base import Completions, Scorer, Scores, cells_of, quoted
from trimtab.scorers.final_answer import FinalAnswer, final_answer, marked_answer
from trimtab.scorers.matching import is_same_text, matches

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers


class AnswerSpec(Spec):
    """1 if the final answer is right, else 0. It does not apply to a row whose cell is empty."""

    answer: Text
    match: Literal["exact", "math"] = "math"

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
        asked = [each.prompt for each in batch.episodes] if batch.episodes else batch.prompts  # without tools' results
        prompts = [as_text(prompt, "") for prompt in asked]
        return Scores(list(map(self._grade, prompts, batch.answers, cells_of(batch, self.answer, "`answer`"))))

    def _grade(self, prompt: str, response: str, cell: Any) -> float:
        if not (accepted := self._right_answers(cell)):
            return math.nan
        given, as_math = final_answer(response), self.match == "math"
        return float(any(is_same_text(response, r.text) or matches(given, r, prompt, as_math) for r in accepted))

    def _right_answers(self, cell: Any) -> list[FinalAnswer]:
        """A cell holds an answer, a worked solution that marks its answer, a list of either, or verl's mapping."""
        if isinstance(cell, list):
            return [right for each in cell for right in self._right_answers(each)]
        if isinstance(cell, dict) and "ground_truth" in cell:
            return self._right_answers(cell["ground_truth"])
        if isinstance(cell, dict):
            raise InputError(f"The column {self.answer!r} holds {quoted(cell)}. Give it a text, a number or a list.")
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return []
        text = str(cell).strip()
        right = marked_answer(text) or FinalAnswer(text, text)
        if re.match(r"\W*[A-Z][a-z]{2}", right.text):  # "Apollo 11" is a name
            right = FinalAnswer(right.text, right.text)
        return [right] if right.text.strip() else []
