"""Score by whether a response holds a phrase."""

from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator, Field

from trimtab.config.locations import Text
from trimtab.scorers.base import Scorer, Scores
from trimtab.scorers.spec import Spec

if TYPE_CHECKING:
    from trimtab.scorers.loading import Scorers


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
