"""The scorer interface. A scorer takes completions, and returns a score for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from trimtab.data.content import Content, as_text, fill_template


@dataclass(frozen=True)
class Completions:
    """What a scorer sees. Text that came from a file, and not from a sampler, has no `ids` or `finished`."""

    prompts: list[Content]
    responses: list[str]
    ids: list[list[int]] | None = None  # the responses' tokens
    finished: list[bool] | None = None

    def texts(self, template: str) -> list[str]:
        """Return each prompt and its response as one text, for a model that has no chat template."""
        pairs = zip(self.prompts, self.responses, strict=True)
        return [as_text(fill_template(template, prompt), response) for prompt, response in pairs]


@dataclass(frozen=True)
class Scores:
    values: Sequence[float]  # one for each completion
    parts: dict[str, Sequence[float]] = field(default_factory=dict)  # the named terms that they are made of


Scorer = Callable[[Completions], Scores]
TextFunction = Callable[[list[Content], list[str]], Sequence[float]]


def from_function(function: TextFunction) -> Scorer:
    return lambda completions: Scores(function(completions.prompts, completions.responses))
