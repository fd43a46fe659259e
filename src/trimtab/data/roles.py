"""A config's data by role: demonstrations, preferences, feedback, prompts or texts.

Whatever a file's role and columns, each of its rows is read as a prompt with some responses.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from trimtab.config.data import Data
from trimtab.data.content import Content, Response
from trimtab.data.records import Reader, clean_spacing
from trimtab.data.repeats import Seen
from trimtab.data.rows import Row
from trimtab.data.sources import DataFile, Sources
from trimtab.data.split import first_prompt, is_held_out, opening, prompt_id, split_key
from trimtab.data.tally import Tally
from trimtab.errors import InputError

OVERLAP = "sharing a conversation with data.validation"


class Exchange(NamedTuple):
    row: Row
    prompt: Content
    responses: Sequence[Response] = ()
    grades: Sequence[float] = ()  # higher is better; only comparisons and feedback have them


class Part(NamedTuple):
    """A role's own rows, or its rows in `data.validation`."""

    role: str
    files: list[DataFile]
    is_validation: bool = False

    @property
    def name(self) -> str:
        """Its name in the report on the data."""
        if not self.is_validation:
            return self.role
        return "validation" if self.role in ("preferences", "feedback") else f"validation.{self.role}"


@dataclass(frozen=True)
class Roles:
    data: Data
    sources: Sources
    reader: Reader

    def own(self, role: str) -> Part:
        return Part(role, self.sources.data(getattr(self.data, role)))

    def parts(self, role: str) -> list[Part]:
        own = [self.own(role)] if getattr(self.data, role) else []
        return own + [part for part in self.validation if part.role == role]

    def read(self, part: Part, tally: Tally | None = None, reader: Reader | None = None) -> Iterator[Exchange]:
        if part.role in ("preferences", "feedback"):
            reader = reader or self.reader
            graded = reader.feedback if part.role == "feedback" else reader.preferences
            return (Exchange(row, *each) for row, each in graded(part.files, tally))
        return (
            self._exchange(part.role, row) for row in self.reader.rows(part.files, tally, trees=part.role != "texts")
        )

    def sided(
        self, part: Part, tally: Tally | None = None, reader: Reader | None = None
    ) -> Iterator[tuple[Exchange, bool]]:
        """Yield each row, and whether it is held out. A user's own validation rows are the only ones that are."""
        for each in self.read(part, tally, reader):
            if not self.data.validation:
                yield each, is_held_out(self.key(each), self.data.validation_share)
            elif part.is_validation or self.key(each) not in self._validation_keys:
                yield each, part.is_validation
            elif tally:
                tally.leave_out(each.row, OVERLAP)

    def key(self, exchange: Exchange) -> int:
        _, prompt, responses, _ = exchange
        if self.data.texts and len(responses) == 1 and isinstance(responses[0], str):
            prompt = opening(prompt, responses[0], self.data.opening_words)  # a model may be asked to continue it
        return split_key(prompt, responses, self.data.prompt_template)

    def prompts(self, tally: Tally | None = None) -> Iterator[tuple[Exchange, bool]]:
        """Yield the rows of `data.prompts`, or else the other data's prompts, or else just "". See `sided`."""
        if not (role := self.data.role_of_prompts):
            return iter([(Exchange(Row("the empty prompt", {}), ""), False)])
        return self._prompts_of(self.own(role), tally)

    def validation_prompts(self, tally: Tally | None = None) -> Iterator[tuple[Exchange, bool]]:
        if not self.validation:
            return iter(())
        by_role = {part.role: part for part in self.validation}
        return self._prompts_of(by_role.get(self.data.role_of_prompts or "", self.validation[0]), tally)

    def columns(self, exchange: Exchange) -> dict[str, Any]:
        """Return the cells that go to the scorers with a prompt. Only `data.prompts` has any."""
        return self.reader.other_columns(exchange.row) if self.data.prompts and exchange.row.cells else {}

    @cached_property
    def validation(self) -> list[Part]:
        if not (given := self.data.validation):
            return []
        if not given.source:
            return [Part(role, self.sources.data(source), True) for role, source in given if source]
        files = self.sources.data(given.source)
        return [Part(role, files, True) for role in self._roles_that_fit(files)]

    @cached_property
    def _validation_keys(self) -> Seen:
        keys = Seen()
        for part in self.validation:
            for each in self.read(part):
                keys.add(self.key(each))
        return keys

    def _roles_that_fit(self, files: list[DataFile]) -> list[str]:
        """Go by the first row. A graded response may be a bad one, so it is never taken for a demonstration."""
        faults = {}
        for role in ("prompts", "preferences", "feedback", "texts", "demonstrations"):
            try:
                next(self.read(Part(role, files)), None)
            except InputError as fault:
                faults[role] = fault
        is_graded = not faults.keys() >= {"preferences", "feedback"}
        usable = ("prompts", "preferences", "feedback", *(() if is_graded else ("texts", "demonstrations")))
        wanted = self.data.roles
        if not (self.data.preferences or self.data.feedback):
            wanted.append("preferences")  # they may come from `label`
        if not (roles := [role for role in wanted if role in usable and role not in faults]):
            why = faults.get(wanted[0], f"Its responses are graded. To use it anyway, set data.validation.{wanted[0]}.")
            raise InputError(f"data.validation cannot be read as {' or '.join(wanted)}. {why}")
        return roles

    def _prompts_of(self, part: Part, tally: Tally | None) -> Iterator[tuple[Exchange, bool]]:
        """Other data gives each distinct prompt once: a text its first words, and a dialogue its first question."""
        if part.role == "prompts":
            yield from self.sided(part, tally)
            return
        seen = Seen()
        for (row, prompt, responses, _), held in self.sided(part):
            if part.role == "texts":
                prompt = opening(prompt, str(responses[0]), self.data.opening_words)
            elif part.role == "demonstrations":
                prompt = first_prompt(prompt)
            if seen.add(prompt_id(prompt)):
                yield Exchange(Row(row.where, {}), prompt), held and bool(prompt)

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
