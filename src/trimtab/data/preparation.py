"""Read, check, split and tokenise a config's prompts and texts."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trimtab.config.data import Data
from trimtab.data.codec import Codec
from trimtab.data.content import Content, as_text
from trimtab.data.demonstrations import first_prompt
from trimtab.data.records import Reader, clean_spacing
from trimtab.data.repeats import Seen
from trimtab.data.rows import Row, blaming
from trimtab.data.sources import Sources
from trimtab.data.split import is_held_out, opening, prompt_id
from trimtab.data.tally import Report, Tally
from trimtab.data.token_tables import PROMPTS, TEXTS, TableWriter
from trimtab.data.truncation import fit, leaving_room
from trimtab.data.turns import is_partly_unrendered
from trimtab.errors import InputError

log = logging.getLogger(__name__)


@dataclass
class Preparation:
    data: Data
    sources: Sources
    codec: Codec
    reads_token_ids: bool = True  # false if the reward model has another vocabulary, so that ids are ambiguous

    @cached_property
    def reader(self) -> Reader:
        return Reader.of(self.data, self.codec.tokenizer, self.reads_token_ids)

    def prompts(self, tally: Tally | None = None) -> Iterator[tuple[Row, Content]]:
        """Yield the prompts that are given, else the distinct ones of the other data, else the empty one."""
        data = self.data
        if data.prompts:
            return ((row, self.reader.prompt(row)) for row in self._rows(data.prompts, tally))
        if graded := data.preferences or data.feedback:
            return self._prompts_of(graded)
        if data.demonstrations and not data.texts:
            rows = self._rows(data.demonstrations)
            return _distinct((row, first_prompt(self.reader.demonstration(row)[0])) for row in rows)
        if data.texts:
            rows = self._rows(data.texts)
            return _distinct((row, opening(*self._exchange(row), data.opening_words)) for row in rows)
        return iter([(Row("the empty prompt", {}), "")])

    def columns(self, row: Row) -> dict[str, Any]:
        """Return the cells that go to the scorers with a prompt. Only `data.prompts` has any."""
        return self.reader.other_columns(row) if self.data.prompts else {}

    def write_prompts(self, max_new_tokens: int, folder: Path) -> tuple[Report, set[int]]:
        """Also returns the ids of the held-out prompts."""
        data, codec, tally, has_tuning = self.data, self.codec, Tally("data.prompts"), False
        if data.prompts:
            tally.survey = self.reader.survey(self.sources.data(data.prompts), "passed to the scorers")
        held_out: set[int] = set()
        limit = codec.room_for_prompt(max_new_tokens, data.max_length)
        with TableWriter(folder / "prompts.parquet", PROMPTS) as table:
            for row, prompt, held in self._split_prompts(tally):
                with blaming(row):
                    ids = whole = codec.encode(prompt) or [codec.start]
                    if len(whole) > limit:
                        ids = codec.prompt(prompt, limit).ids
                    unrendered = is_partly_unrendered(codec, prompt) and "unrendered"
                table.add(prompt=json.dumps(prompt), ids=ids, held_out=held, columns=columns_json(self.columns(row)))
                tally.keep(row, prompt, len(whole), ids != whole and "truncated", unrendered)
                tally.rendered = tally.rendered or codec.spelled(ids)
                has_tuning |= not held
                if held:
                    held_out.add(prompt_id(prompt))
        report = tally.close(data.max_dropped_share)
        if not (has_tuning and held_out):
            log.warning("There are too few prompts to hold any out, so evaluation samples the same ones afresh.")
            held_out.clear()
        return {"prompts": report | {"held_out": len(held_out)}}, held_out

    def write_texts(self, held_out: set[int], with_rewards: bool, folder: Path) -> Report:
        data, codec, files, held_count = self.data, self.codec, self.sources.data(str(self.data.texts)), 0
        tally, limit = Tally("data.texts", survey=self.reader.survey(files)), min(data.max_length, codec.context - 1)
        with TableWriter(folder / "texts.parquet", TEXTS) as table:
            for row in self.reader.rows(files, tally):
                prompt, response = self._exchange(row)
                with blaming(row):
                    turns, [answer] = codec.exchange_as_read(prompt, [response])
                    context, continuation = codec.encode(turns), codec.continuation(turns, answer)
                    length = len(context) + len(continuation)
                    if (shorter := leaving_room(codec, turns, length, limit)) != turns:
                        context = codec.encode(shorter)
                if not response.strip() or not continuation:
                    tally.drop(row, "empty text")
                    continue
                context, [tail], *_ = fit(codec, context, [continuation], limit, not isinstance(turns, str))
                opening_id = prompt_id(opening(prompt, response, data.opening_words))
                held = opening_id in held_out
                table.add(
                    text=as_text(prompt, response),
                    prompt=json.dumps(prompt),
                    response=response,
                    input_ids=context + tail,
                    prompt_length=len(context),
                    truncated=length > limit,
                    opening_id=opening_id,
                    held_out=held,
                    reward=self.reader.reward(row) if with_rewards else None,
                )
                tally.keep(row, {"prompt": prompt, "response": response}, length, length > limit and "truncated")
                held_count += held
        report = tally.close(data.max_dropped_share)
        if held_count == report["rows"]:
            raise InputError("data.texts: every text opens with a held-out prompt. Add texts to tune on.")
        return {"texts": report | {"held_out": held_count}}

    def _split_prompts(self, tally: Tally) -> Iterator[tuple[Row, Content, bool]]:
        """A validation file's own prompts are the held-out ones, where it has any. Otherwise the hash decides."""
        data, own = self.data, []
        if data.validation and (data.preferences or data.feedback) and not data.prompts:
            seen = Seen()
            for _, prompt in self.prompts():
                seen.add(prompt_id(prompt))
            own = [(row, p, True) for row, p in self._prompts_of(data.validation) if prompt_id(p) not in seen]
        for row, prompt in self.prompts(tally):
            yield row, prompt, not own and is_held_out(prompt, data.validation_share)
        yield from own

    def _prompts_of(self, source: str) -> Iterator[tuple[Row, Content]]:
        read = self.reader.feedback if self.data.feedback else self.reader.preferences
        return _distinct((row, each.prompt) for row, each in read(self.sources.data(source)))

    def _rows(self, source: str, tally: Tally | None = None) -> Iterator[Row]:
        return self.reader.rows(self.sources.data(source), tally)

    def _exchange(self, row: Row) -> tuple[Content, str]:
        prompt, response = self.reader.exchange(row)
        if not self.data.clean_spacing:
            return prompt, response
        return clean_spacing(prompt) if isinstance(prompt, str) else prompt, clean_spacing(response)


def _distinct(prompts: Iterator[tuple[Row, Content]]) -> Iterator[tuple[Row, Content]]:
    seen = Seen()
    return ((row, prompt) for row, prompt in prompts if seen.add(prompt_id(prompt)))


def columns_json(columns: dict[str, Any]) -> str:
    return json.dumps(columns, default=str)  # Parquet's dates and decimals become text
