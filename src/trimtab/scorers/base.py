"""The scorer interface. A scorer takes completions, and returns a score for each."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from trimtab.data.content import Content, as_text, fill_template, set_apart, without_reasoning


@dataclass(frozen=True)
class Completions:
    """What a scorer sees. Text that came from a file, and not from a sampler, has no `ids` or `finished`."""

    prompts: list[Content]
    responses: list[str]
    ids: list[list[int]] | None = None  # the responses' tokens
    finished: list[bool] | None = None
    columns: list[dict[str, Any]] | None = None  # for each prompt, the other cells of its row
    max_new_tokens: int | None = None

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
    unread: Set[int] = frozenset()  # the rows for which a server's reply held no score, if only for one part


Scorer = Callable[[Completions], Scores]
TextFunction = Callable[[list[Content], list[str]], Sequence[float]]


def from_function(function: TextFunction) -> Scorer:
    return lambda completions: Scores(function(completions.prompts, completions.responses))
