"""Read, check, split and tokenise all of a config's data. `tokenize` keeps the result; `validate` does not."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trimtab.config.schema import Data
from trimtab.data.records import Columns, clean_spacing
from trimtab.data.split import is_held_out, opening, prompt_id
from trimtab.data.tables import Row
from trimtab.data.tally import Tally
from trimtab.data.token_tables import COMPARISONS, PROMPTS, TEXTS, TableWriter
from trimtab.data.truncation import Fitted, fit, fit_comparison
from trimtab.errors import InputError
from trimtab.models.reward import scored_ids
from trimtab.models.settings import Content
from trimtab.models.text import Codec, as_text
from trimtab.store.sources import DataFile, Sources

log = logging.getLogger(__name__)

Report = dict[str, dict[str, Any]]


@dataclass
class Preparation:
    data: Data
    sources: Sources

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.data.columns)

    def prompts(self) -> Iterator[tuple[Row, Content]]:
        """The prompts that are given, else the preferences' or the texts' distinct ones, else the empty one."""
        data, columns = self.data, self.columns
        if data.prompts:
            return ((row, columns.prompt(row)) for row in self._rows(data.prompts))
        if data.preferences:
            return self._prompts_of(data.preferences)
        if data.texts:
            rows = self._rows(data.texts)
            return _distinct((row, opening(*self._exchange(row), data.opening_words)) for row in rows)
        return iter([(Row("the empty prompt", {}), "")])

    def write_prompts(self, codec: Codec, folder: Path) -> tuple[Report, set[int]]:
        """Also returns the ids of the held-out prompts."""
        data, tally = self.data, Tally("data.prompts")
        tuning: set[int] = set()
        held_out: set[int] = set()
        with TableWriter(folder / "prompts.parquet", PROMPTS) as table:
            for row, prompt, held in self._split_prompts():
                with _blaming(row):
                    ids = codec.prompt(prompt, data.max_length).ids
                    tally.keep(truncated=len(codec.encode(prompt)) > len(ids))
                table.add(prompt=json.dumps(prompt), ids=ids, held_out=held)
                (held_out if held else tuning).add(prompt_id(prompt))
        report = tally.close(data.max_dropped_share)
        if not (tuning and held_out):
            log.warning("There are too few prompts to hold any out, so evaluation samples the same ones afresh.")
            held_out.clear()
        return {"prompts": report | {"held_out": len(held_out)}}, held_out

    def write_comparisons(self, codec: Codec, files: list[DataFile], folder: Path) -> Report:
        data, tally = self.data, Tally("data.preferences" if self.data.preferences else "label")
        columns = self.columns if data.preferences else Columns({})
        trained_on: set[int] = set()
        with (
            TableWriter(folder / "train.parquet", COMPARISONS) as train,
            TableWriter(folder / "validation.parquet", COMPARISONS) as validation,
        ):
            for prompt, row in self._comparisons(codec, columns, files, tally):
                # An empty prompt has nothing to give away, so its comparisons are split one by one.
                held = not data.validation and is_held_out(prompt or str(row), data.validation_share)
                (validation if held else train).add(**row)
                if data.validation and prompt:
                    trained_on.add(prompt_id(prompt))
            report = {"preferences": tally.close(data.max_dropped_share) | {"held_out": validation.count}}
            if data.validation:
                report["validation"] = self._write_validation(codec, data.validation, validation, trained_on)
        if not (train.count and validation.count):
            log.warning("There are too few prompts to hold any out, so accuracy is that on the training data.")
            report["preferences"]["held_out"] = 0
        return report

    def check_validation(self, codec: Codec, folder: Path) -> Report:
        with TableWriter(folder / "validation.parquet", COMPARISONS) as table:
            return {"validation": self._write_validation(codec, str(self.data.validation), table, set())}

    def write_texts(self, codec: Codec, held_out: set[int], with_rewards: bool, folder: Path) -> Report:
        data, tally, held_count = self.data, Tally("data.texts"), 0
        with TableWriter(folder / "texts.parquet", TEXTS) as table:
            for row in self._rows(str(data.texts)):
                prompt, response = self._exchange(row)
                with _blaming(row):
                    context, continuation = codec.encode(prompt), codec.continuation(prompt, response)
                if not response.strip() or not continuation:
                    tally.drop(row, "empty text")
                    continue
                context, [continuation], truncated = fit(
                    codec, context, [continuation], min(data.max_length, codec.context - 1)
                )
                opening_id = prompt_id(opening(prompt, response, data.opening_words))
                held = opening_id in held_out
                table.add(
                    text=as_text(prompt, response),
                    prompt=json.dumps(prompt),
                    response=response,
                    input_ids=context + continuation,
                    prompt_length=len(context),
                    truncated=truncated,
                    opening_id=opening_id,
                    held_out=held,
                    reward=self.columns.reward(row) if with_rewards else None,
                )
                tally.keep(truncated)
                held_count += held
        report = tally.close(data.max_dropped_share)
        if held_count == tally.rows:
            raise InputError("data.texts: every text opens with a held-out prompt. Add texts to tune on.")
        return {"texts": report | {"held_out": held_count}}

    def _split_prompts(self) -> Iterator[tuple[Row, Content, bool]]:
        """A validation file's own prompts are the held-out ones, where it has any. Otherwise the hash decides."""
        data, own = self.data, []
        if data.validation and data.preferences and not data.prompts:
            seen = {prompt_id(prompt) for _, prompt in self.prompts()}
            own = [(row, p, True) for row, p in self._prompts_of(data.validation) if prompt_id(p) not in seen]
        for row, prompt in self.prompts():
            yield row, prompt, not own and is_held_out(prompt, data.validation_share)
        yield from own

    def _write_validation(self, codec: Codec, source: str, table: TableWriter, trained_on: set[int]) -> dict[str, Any]:
        tally, overlap = Tally("data.validation"), 0
        for prompt, row in self._comparisons(codec, self.columns, self.sources.data(source), tally):
            table.add(**row)
            overlap += prompt_id(prompt) in trained_on
        if overlap:
            log.warning(
                "data.validation: %d of its %d rows have a prompt that overlaps with training. They are kept, "
                "so accuracy may look better than it is.",
                overlap,
                tally.rows,
            )
        return tally.close(self.data.max_dropped_share) | {"overlap": overlap}

    def _comparisons(
        self, codec: Codec, columns: Columns, files: list[DataFile], tally: Tally
    ) -> Iterator[tuple[Content, dict[str, Any]]]:
        for row in columns.rows(files):
            prompt, responses, best = columns.preference(row)
            with _blaming(row):
                sequences = [scored_ids(codec, prompt, response) for response in responses]
            # A copy of the best response is as good as it is.
            best = [index for index, ids in enumerate(sequences) if any(ids == sequences[b] for b in best)]
            fitted = fit_comparison(codec, sequences, self.data.max_length)
            if columns.has_blank_side(row):
                tally.drop(row, "empty response")
            elif len(best) == len(responses):
                tally.drop(row, "identical or tied responses")
            elif _hides_the_best(fitted, best):
                tally.drop(row, "responses that differ only past max_length")
            else:
                tally.keep(fitted.truncated)
                yield prompt, {"shared": fitted.shared, "tails": fitted.tails, "best": best}

    def _prompts_of(self, preferences: str) -> Iterator[tuple[Row, Content]]:
        return _distinct((row, self.columns.preference(row).prompt) for row in self._rows(preferences))

    def _rows(self, source: str) -> Iterator[Row]:
        return self.columns.rows(self.sources.data(source))

    def _exchange(self, row: Row) -> tuple[Content, str]:
        prompt, response = self.columns.exchange(row)
        if not self.data.clean_spacing:
            return prompt, response
        return clean_spacing(prompt) if isinstance(prompt, str) else prompt, clean_spacing(response)


def _hides_the_best(fitted: Fitted, best: list[int]) -> bool:
    winners = [fitted.tails[index] for index in best]
    return any(tail in winners for index, tail in enumerate(fitted.tails) if index not in best)


def _distinct(prompts: Iterator[tuple[Row, Content]]) -> Iterator[tuple[Row, Content]]:
    seen = set()
    for row, prompt in prompts:
        if (identity := prompt_id(prompt)) not in seen:
            seen.add(identity)
            yield row, prompt


@contextmanager
def _blaming(row: Row) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise row.error(str(error)) from error
