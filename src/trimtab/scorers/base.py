"""The scorer interface. A scorer takes completions, and returns a score for each."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from trimtab.data.content import Content, as_text, fill_template, set_apart, without_reasoning
from trimtab.data.episodes import Episode
from trimtab.errors import InputError

MAX_SCORE = 1e18  # its square still fits in float32
QUOTED_CHARACTERS = 400


@dataclass(frozen=True)
class Completions:
    """What a scorer sees. Text that came from a file, and not from a sampler, has no `ids` or `finished`.

    In an environment, the response is the last answer, and the prompt is the whole conversation before it.
    """

    prompts: list[Content]
    responses: list[str]
    ids: list[list[int]] | None = None  # the responses' tokens
    finished: list[bool] | None = None
    columns: list[dict[str, Any]] | None = None  # for each prompt, the other cells of its row
    max_new_tokens: int | None = None
    episodes: list[Episode] | None = None

    @property
    def answers(self) -> list[str]:
        """The responses without their reasoning."""
        return [without_reasoning(response) for response in self.responses]

    def texts(self, template: str, as_chat: bool = False) -> list[str]:
        """Return each prompt and its answer as one text, for a model that has no chat template."""
        answers = map(set_apart, self.prompts, self.answers) if as_chat else self.answers
        pairs = zip(self.prompts, answers, strict=True)
        return [as_text(fill_template(template, prompt), response) for prompt, response in pairs]


@dataclass(frozen=True)
class Scores:
    values: Sequence[float]  # one for each completion; NaN where the scorer does not apply
    parts: dict[str, Sequence[float]] = field(default_factory=dict)  # the named terms that they are made of
    raw: Sequence[float] | None = None  # the values before a gain and a bias, if those were applied
    unread: Set[int] = frozenset()  # the rows that a judge failed to grade; their values are NaN


Scorer = Callable[[Completions], Scores]
TextFunction = Callable[[list[Content], list[str]], Sequence[float]]


def from_function(function: TextFunction) -> Scorer:
    return lambda completions: Scores(function(completions.prompts, completions.responses))


def weighted_sum(scores: Sequence[float], weights: Sequence[float]) -> float:
    """Add up the parts that apply, as TRL does. If none applies, neither does the sum."""
    terms = [weight * score for score, weight in zip(scores, weights, strict=True) if not math.isnan(score)]
    return math.fsum(terms) if terms else math.nan


def quoted(value: object) -> str:
    """Return a value's repr for a message, without its middle if it is long."""
    try:
        text, half = repr(value), QUOTED_CHARACTERS // 2
    except ValueError:  # Python refuses to print the longest integers
        return "a number of hundreds of digits"
    return text if len(text) <= QUOTED_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def columns_as_lists(batch: Completions) -> dict[str, list[Any]]:
    """Return each column with one cell for each response. A row that lacks the column gives None."""
    rows = batch.columns or []
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def cells_of(batch: Completions, column: str, scorer: str) -> list[Any]:
    """Return a column that a scorer cannot do without. Its name may be in any letter case.

    In mixed data a whole batch may lack it by chance, so only `validate` can tell that the name is wrong.
    """
    if batch.columns is None:
        raise InputError(f"The scorer {scorer} needs the column {column!r}, which only data.prompts can give it.")
    return [row.get(column, _folded(row).get(column.casefold())) for row in batch.columns]


def _folded(row: dict[str, Any]) -> dict[str, Any]:
    return {name.casefold(): cell for name, cell in row.items()}
