"""A config's data by role: demonstrations, preferences, feedback, prompts, texts or validation.

Whatever a file's role and columns, each of its rows is read as a prompt with some responses.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trimtab.config.data import Data
from trimtab.data.content import Content, Response
from trimtab.data.records import Reader, clean_spacing
from trimtab.data.repeats import Seen
from trimtab.data.rows import Row
from trimtab.data.sources import DataFile, Sources
from trimtab.data.split import first_prompt, is_held_out, opening, prompt_id, split_key
from trimtab.data.tally import Tally


class Exchange(NamedTuple):
    row: Row
    prompt: Content
    responses: Sequence[Response] = ()


@dataclass(frozen=True)
class Roles:
    data: Data
    sources: Sources
    reader: Reader

    def files(self, role: str) -> list[DataFile]:
        return self.sources.data(getattr(self.data, role))

    def read(self, role: str, tally: Tally | None = None) -> Iterator[Exchange]:
        reader, files = self.reader, self.files(role)
        if role in ("preferences", "feedback", "validation"):
            graded = (reader.feedback if self.data.feedback else reader.preferences)(files, tally)
            return (Exchange(row, each.prompt, each.responses) for row, each in graded)
        return (self._exchange(role, row) for row in reader.rows(files, tally))

    def is_held_out(self, exchange: Exchange) -> bool:
        key = split_key(exchange.prompt, exchange.responses, self.data.prompt_template)
        return is_held_out(key, self.data.validation_share)

    def prompts(self, tally: Tally | None = None) -> Iterator[Exchange]:
        """Yield the rows of `data.prompts`, or else those prompts that the other data holds, or else just ""."""
        if not (role := self.data.role_of_prompts):
            return iter([Exchange(Row("the empty prompt", {}), "")])
        return self.read(role, tally) if role == "prompts" else self.prompts_of(role)

    def prompts_of(self, role: str) -> Iterator[Exchange]:
        """Yield each distinct prompt once. A text gives its first words, and a dialogue its first question."""
        seen = Seen()
        for row, prompt, responses in self.read(role):
            if role == "texts":
                prompt = opening(prompt, str(responses[0]), self.data.opening_words)
            elif role == "demonstrations":
                prompt = first_prompt(prompt)
            if seen.add(prompt_id(prompt)):
                yield Exchange(row, prompt)

    def columns(self, row: Row) -> dict[str, Any]:
        """Return the cells that go to the scorers with a prompt. Only `data.prompts` has any."""
        return self.reader.other_columns(row) if self.data.prompts else {}

    def _exchange(self, role: str, row: Row) -> Exchange:
        if role == "prompts":
            return Exchange(row, self.reader.prompt(row))
        prompt, response = self.reader.exchange(row) if role == "texts" else self.reader.demonstration(row)
        if role == "texts" and self.data.clean_spacing:
            prompt, response = (
                clean_spacing(prompt) if isinstance(prompt, str) else prompt,
                clean_spacing(str(response)),
            )
        return Exchange(row, prompt, [response])
