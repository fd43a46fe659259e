"""Penalise long responses, with DAPO's soft overlong punishment (Yu et al. 2025)."""

from typing import TYPE_CHECKING

from pydantic import Field

from trimtab.errors import InputError
from trimtab.scorers.base import Completions, Scorer, Scores
from trimtab.scorers.spec import Spec

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers


class LengthSpec(Spec):
    """0 up to this many tokens, then falling to -1 at `generation.max_new_tokens`."""

    length: int = Field(ge=0, strict=True)

    def load(self, context: "Scorers") -> Scorer:
        return self._score

    def needs_tokens(self, context: "Scorers") -> bool:
        return True

    def _score(self, batch: Completions) -> Scores:
        if batch.ids is None or batch.max_new_tokens is None:
            raise InputError("The length scorer counts sampled tokens, so it cannot score text from a file. Remove it.")
        return Scores([length_penalty(len(ids), self.length, batch.max_new_tokens) for ids in batch.ids])


def length_penalty(tokens: int, free: int, limit: int) -> float:
    if tokens <= free:
        return 0.0
    return -1.0 if tokens >= limit else (free - tokens) / (limit - free)
