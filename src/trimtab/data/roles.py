"""A config's data by role: demonstrations, preferences, feedback, prompts or texts.

Whatever a file's role and columns, each of its rows is read as a prompt with some responses.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple

from trimtab.config.data import ROLES, Data
from trimtab.config.sources import Source, sources_in
from trimtab.data.content import Content, Response, turns_of
from trimtab.data.messages import as_turns
from trimtab.data.records import Reader, clean_spacing
from trimtab.data.repeats import Seen
from trimtab.data.rows import Row
from trimtab.data.selection import IDLE_REPLAY, Offer, Selection, copies_of, select
from trimtab.data.source_files import files_of
from trimtab.data.sources import DataFile, Sources
from trimtab.data.split import first_prompt, is_held_out, opening, prompt_id, split_key
from trimtab.data.tally import Tally
from trimtab.errors import InputError
from trimtab.registry.ledger import Ledger
from trimtab.store.hashing import short_id

OldRows = Literal["replayed", "replayed or held out", "all"]  # which of those that the champion has seen
OVERLAP = "sharing a conversation with data.validation"


class Exchange(NamedTuple):
    row: Row
    prompt: Content
    responses: Sequence[Response] = ()
    grades: Sequence[float] = ()  # higher is better; only comparisons and feedback have them
    source: Source | None = None
    id: int = 0  # by which a ledger knows it; see `Roles.identified`
    copies: int = 1  # how often it is trained on

    @property
    def source_name(self) -> str:
        return (self.source and self.source.name) or ""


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
    _readers: dict[tuple[Reader, str], Reader] = field(default_factory=dict)
    _selections: dict[str, Selection] = field(default_factory=dict)

    def own(self, role: str) -> Part:
        return Part(role, self._files(role, self.data.sources_of(role)))

    def parts(self, role: str) -> list[Part]:
        own = [self.own(role)] if getattr(self.data, role) else []
        return own + [part for part in self.validation if part.role == role]

    def read(self, part: Part, tally: Tally | None = None, reader: Reader | None = None) -> Iterator[Exchange]:
        for source, files in groupby(part.files, lambda file: file.source):
            own = self.reader_of(source, reader)
            if part.role in ("preferences", "feedback"):
                graded = own.feedback if part.role == "feedback" else own.preferences
                yield from (Exchange(row, *each, source) for row, each in graded(files, tally))
            else:
                rows = own.rows(files, tally, trees=part.role != "texts")
                yield from (Exchange(row, *self._exchange(part.role, row, own), (), source) for row in rows)

    def reader_of(self, source: Source | None, reader: Reader | None = None) -> Reader:
        reader = reader or self.reader
        if not (source and (source.columns or source.traces)):
            return reader
        columns = source.columns if source.traces else self.data.columns | source.columns
        if (name := (reader, repr(columns))) not in self._readers:
            self._readers[name] = reader.with_columns(columns)
        return self._readers[name]

    def identified(self, part: Part, tally: Tally | None = None, reader: Reader | None = None) -> Iterator[Exchange]:
        """Give each row an id, from its content. A row that comes again is new each time."""
        earlier = Seen()
        for each in self.read(part, tally, reader):
            columns = columns_json(self.columns(each)) if part.role == "prompts" else None
            said = [_words(each.prompt), *(_words(turns_of(response)) for response in each.responses)]
            content = short_id([part.role, said, list(map(float, each.grades)), columns])
            yield each._replace(id=short_id([content, earlier.count(content)]))

    def sided(
        self, part: Part, tally: Tally | None = None, reader: Reader | None = None, with_ids: bool = False
    ) -> Iterator[tuple[Exchange, bool]]:
        """Yield each row that is not set aside, and whether it is held out.

        A user's own validation rows are the only ones that are.
        """
        ledger, share = self.sources.ledger or Ledger(), self.data.validation_share
        for each in (self.identified if with_ids or self.sources.start else self.read)(part, tally, reader):
            if part.is_validation:
                yield each, True
                continue
            key = self.key(each)
            if why := ledger.aside.get(each.id) or (self.data.validation and key in self._validation_keys and OVERLAP):
                if tally:
                    tally.leave_out(each.row, why)
            elif not self.data.validation and (is_held_out(key, share) or key in ledger.held_out):
                yield each, True
            else:
                yield each._replace(copies=copies_of(key, each.source.weight if each.source else 1)), False

    def chosen(
        self, part: Part, tally: Tally | None = None, reader: Reader | None = None, old: OldRows = "replayed"
    ) -> Iterator[tuple[Exchange, bool]]:
        """Yield the rows that this run learns from, or tests on. See `sided`."""
        for each, held in self.sided(part, tally, reader):
            is_due = (
                part.is_validation or old == "all" or (held and old == "replayed or held out") or self._is_new(each)
            )
            if each.copies and (is_due or self.selection(part.role).replays(each.id)):
                yield each, held
            elif tally:
                tally.skipped += 1

    def selection(self, role: str) -> Selection:
        if role not in self._selections:
            offers = (
                Offer(each.id, self._is_new(each), each.copies, each.grades[0] if role == "feedback" else None)
                for each, held in self.sided(self.own(role))
                if each.copies and not held
            )
            when_idle = 0 if role == "demonstrations" else IDLE_REPLAY  # old ones would only undo later tuning
            start = self.sources.start
            self._selections[role] = select(offers, self.data.replay, when_idle, start.digest if start else "")
        return self._selections[role]

    def key(self, exchange: Exchange) -> int:
        row, prompt, responses, *_ = exchange
        if row.session_key is not None:
            return row.session_key
        if self.data.texts and len(responses) == 1 and isinstance(responses[0], str):
            prompt = opening(prompt, responses[0], self.data.opening_words)  # a model may be asked to continue it
        return split_key(prompt, responses, self.data.prompt_template)

    def prompts(
        self, tally: Tally | None = None, old: OldRows = "replayed or held out"
    ) -> Iterator[tuple[Exchange, bool]]:
        """Yield the rows of `data.prompts`, or else the other data's prompts, or else just "". See `sided`."""
        if not (role := self.data.role_of_prompts):
            return iter([(Exchange(Row("the empty prompt", {}), ""), False)])
        return self._prompts_of(self.own(role), tally, old)

    def validation_prompts(self, tally: Tally | None = None) -> Iterator[tuple[Exchange, bool]]:
        if not self.validation:
            return iter(())
        by_role = {part.role: part for part in self.validation}
        return self._prompts_of(by_role.get(self.data.role_of_prompts or "", self.validation[0]), tally)

    def columns(self, exchange: Exchange) -> dict[str, Any]:
        """Return the cells that go to the scorers with a prompt. Only `data.prompts` has any."""
        has_some = self.data.prompts and exchange.row.cells
        return self.reader_of(exchange.source).other_columns(exchange.row) if has_some else {}

    @cached_property
    def validation(self) -> list[Part]:
        if not (given := self.data.validation):
            return []
        if not given.source:
            return [Part(role, self._files(role, sources_in(each)), True) for role, each in given if each]
        files = self.sources.data(given.source)
        return [Part(role, files, True) for role in self._roles_that_fit(files)]

    @cached_property
    def _validation_keys(self) -> Seen:
        keys = Seen()
        for part in self.validation:
            for each in self.read(part):
                keys.add(self.key(each))
        return keys

    def _files(self, role: str, sources: list[Source]) -> list[DataFile]:
        return [file for each in sources for file in files_of(role, each, self.sources, self.reader_of(each))]

    def _is_new(self, exchange: Exchange) -> bool:
        ledger = self.sources.ledger
        return not (ledger and ledger.has_seen(exchange.id, self.key(exchange)))

    def _roles_that_fit(self, files: list[DataFile]) -> list[str]:
        """Go by the first row. A graded response may be a bad one, so it is never taken for a demonstration."""
        faults = {}
        for role in ROLES:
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

    def _prompts_of(self, part: Part, tally: Tally | None, old: OldRows = "all") -> Iterator[tuple[Exchange, bool]]:
        """Other data gives each distinct prompt once: a text its first words, and a dialogue its first question."""
        if part.role == "prompts":
            yield from self.chosen(part, tally, old=old)
            return
        seen = Seen()
        for each, held in self.chosen(part, old=old):
            row, prompt, responses, *_ = each
            if part.role == "texts":
                prompt = opening(prompt, str(responses[0]), self.data.opening_words)
            elif part.role == "demonstrations":
                prompt = first_prompt(prompt)
            if seen.add(prompt_id(prompt)):
                bare = Row(row.where, {}, session_key=row.session_key)
                yield Exchange(bare, prompt, source=each.source, copies=each.copies), held and bool(prompt)

    def _exchange(self, role: str, row: Row, reader: Reader) -> tuple[Content, list[Response]]:
        if role == "prompts":
            return reader.prompt(row), []
        prompt, response = reader.exchange(row) if role == "texts" else reader.demonstration(row)
        if role == "texts" and self.data.clean_spacing:
            return clean_spacing(prompt) if isinstance(prompt, str) else prompt, [clean_spacing(str(response))]
        return prompt, [response]


def _words(content: Content) -> list[str]:
    """One reader may make turns of what another keeps as text, and a row's id must not depend on which."""
    turns = as_turns(content) if isinstance(content, str) else content
    calls = (json.dumps(call["function"], sort_keys=True) for turn in turns for call in turn.get("tool_calls", ()))
    return [*(word for turn in turns for word in turn["content"].split()), *calls]


def columns_json(columns: dict[str, Any]) -> str:
    return json.dumps(columns, default=str)  # Parquet's dates and decimals become text
