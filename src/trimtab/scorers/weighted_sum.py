"""Score with a weighted sum of other scorers."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import Field

from trimtab.config.scorers import Name, ScorerSpec, Spec
from trimtab.config.section import Section
from trimtab.scorers.base import Completions, Scorer, Scores, weighted_sum
from trimtab.scorers.rules import LengthSpec, RegexSpec

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers


class Part(Section):
    scorer: ScorerSpec
    weight: float = Field(1.0, ge=-1e9, le=1e9)


class SumSpec(Spec):
    """Each part is also reported unweighted. The parts of a sum within a sum are named `outer/inner`."""

    sum: dict[Name, Part] = Field(min_length=1)

    def load(self, context: "Scorers") -> Scorer:
        scorers = {name: context.load(part.scorer) for name, part in self.sum.items()}
        weights = [part.weight for part in self.sum.values()]

        def scorer(batch: Completions) -> Scores:
            parts: dict[str, Sequence[float]] = {}
            unread: set[int] = set()
            for name, part in scorers.items():
                scores = part(batch)
                unread |= scores.unread
                parts |= {name: scores.values} | {f"{name}/{inner}": values for inner, values in scores.parts.items()}
            rows = zip(*(parts[name] for name in scorers), strict=True)
            # A part that failed to grade is not one that does not apply: the other parts alone would mislead.
            sums = [math.nan if row in unread else weighted_sum(terms, weights) for row, terms in enumerate(rows)]
            return Scores(sums, parts, unread=unread)

        return scorer

    def part_names(self) -> list[str]:
        names = []
        for name, part in self.sum.items():
            names += [name, *(f"{name}/{inner}" for inner in part.scorer.part_names())]
        return names

    @property
    def checks_answers(self) -> bool:
        """A pattern beside an answer checks its form, and a penalty can only count against length."""
        others = [part for part in self.sum.values() if not part.scorer.checks_answers]
        is_neutral = (isinstance(part.scorer, RegexSpec | LengthSpec) and part.weight >= 0 for part in others)
        return len(others) < len(self.sum) and all(is_neutral)

    def leaves(self, key: str) -> dict[str, Spec]:
        nested = (part.scorer.leaves(f"{key}.sum.{name}.scorer") for name, part in self.sum.items())
        return {inner: leaf for leaves in nested for inner, leaf in leaves.items()}
