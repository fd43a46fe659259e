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
from trimtab.data.codec import Codec
from trimtab.data.content import Content, as_text
from trimtab.data.records import Preference, Reader, clean_spacing
from trimtab.data.repeats import Repeats
from trimtab.data.sources import DataFile, Sources
from trimtab.data.split import is_held_out, opening, prompt_id
from trimtab.data.tables import Row
from trimtab.data.tally import Tally
from trimtab.data.token_tables import COMPARISONS, PROMPTS, TEXTS, TableWriter
from trimtab.data.truncation import Fitted, fit, fit_comparison
from trimtab.errors import InputError

log = logging.getLogger(__name__)

Report = dict[str, dict[str, Any]]

COMPARISON_REMARKS = ("truncated", "no_prompt", "duplicates", "contradictions")


@dataclass
class Preparation:
    data: Data
    sources: Sources
    tokenizer: Any  # for data that holds token ids

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.data.columns, self.tokenizer)

    def prompts(self) -> Iterator[tuple[Row, Content]]:
        """The prompts that are given, else the preferences' or the texts' distinct ones, else the empty one."""
        data = self.data
        if data.prompts:
            return ((row, self.reader.prompt(row)) for row in self._rows(data.prompts))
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
                    whole = codec.encode(prompt) or [codec.start]
                ids = codec.keep_end(whole, min(data.max_length, codec.context))
                tally.keep(row, prompt, len(whole), ids != whole and "truncated")
                table.add(prompt=json.dumps(prompt), ids=ids, held_out=held)
                (held_out if held else tuning).add(prompt_id(prompt))
        report = tally.close(data.max_dropped_share)
        if not (tuning and held_out):
            log.warning("There are too few prompts to hold any out, so evaluation samples the same ones afresh.")
            held_out.clear()
        return {"prompts": report | {"held_out": len(held_out)}}, held_out

    def write_comparisons(self, codec: Codec, files: list[DataFile], folder: Path) -> Report:
        data, held_count = self.data, 0
        name, reader = ("data.preferences", self.reader) if data.preferences else ("label", Reader({}))
        tally = Tally(name, COMPARISON_REMARKS)
        trained_on: set[int] = set()
        with (
            TableWriter(folder / "train.parquet", COMPARISONS) as train,
            TableWriter(folder / "validation.parquet", COMPARISONS) as validation,
        ):
            for prompt, comparisons in self._comparisons(codec, reader, files, tally, set()):
                # An empty prompt has nothing to give away, so its rows are split one by one.
                held = not data.validation and is_held_out(prompt or str(comparisons), data.validation_share)
                held_count += held
                for comparison in comparisons:
                    (validation if held else train).add(**comparison)
                if data.validation and prompt:
                    trained_on.add(prompt_id(prompt))
            report = {"preferences": tally.close(data.max_dropped_share) | {"held_out": held_count}}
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
                length = len(context) + len(continuation)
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
                    reward=self.reader.reward(row) if with_rewards else None,
                )
                tally.keep(row, {"prompt": prompt, "response": response}, length, truncated and "truncated")
                held_count += held
        report = tally.close(data.max_dropped_share)
        if held_count == report["rows"]:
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
        tally = Tally("data.validation", (*COMPARISON_REMARKS, "overlap"))
        for _, comparisons in self._comparisons(codec, self.reader, self.sources.data(source), tally, trained_on):
            for comparison in comparisons:
                table.add(**comparison)
        return tally.close(self.data.max_dropped_share)

    def _comparisons(
        self, codec: Codec, reader: Reader, files: list[DataFile], tally: Tally, trained_on: set[int]
    ) -> Iterator[tuple[Content, list[dict[str, Any]]]]:
        repeats = Repeats()
        for row, preference in reader.preferences(files):
            prompt = preference.prompt
            with _blaming(row):
                sequences = [codec.scored_ids(prompt, response) for response in preference.responses]
            rounds = _rounds(sequences, preference)
            fitted = [(fit_comparison(codec, rivals, self.data.max_length), best) for rivals, best in rounds]
            if reader.has_blank_side(row):
                tally.drop(row, "empty response")
            elif not rounds:
                tally.drop(row, "identical or tied responses" if sequences[1:] else "having only one response")
            elif any(_hides_the_best(*each) for each in fitted):
                tally.drop(row, "responses that differ only past max_length")
            else:
                cut = any(each.truncated for each, _ in fitted) and "truncated"
                leaks = bool(trained_on) and prompt_id(prompt) in trained_on and "overlap"
                bare = not (prompt or reader.has(row, "prompt")) and "no_prompt"
                remarks = (cut, leaks, bare, repeats.note(preference))
                tally.keep(row, preference._asdict(), max(map(len, sequences)), *remarks)
                yield prompt, [{"shared": each.shared, "tails": each.tails, "best": best} for each, best in fitted]

    def _prompts_of(self, preferences: str) -> Iterator[tuple[Row, Content]]:
        return _distinct((row, each.prompt) for row, each in self.reader.preferences(self.sources.data(preferences)))

    def _rows(self, source: str) -> Iterator[Row]:
        return self.reader.rows(self.sources.data(source))

    def _exchange(self, row: Row) -> tuple[Content, str]:
        prompt, response = self.reader.exchange(row)
        if not self.data.clean_spacing:
            return prompt, response
        return clean_spacing(prompt) if isinstance(prompt, str) else prompt, clean_spacing(response)


def _rounds(sequences: list[list[int]], preference: Preference) -> list[tuple[list[list[int]], list[int]]]:
    """Best-of-k comparisons: the best against all, then the next best against the rest (Plackett-Luce)."""
    left, rounds = list(zip(sequences, preference.grades, strict=True)), []
    while left:
        top = max(grade for _, grade in left)
        winners = [ids for ids, grade in left if grade == top]  # a copy of a winner is as good as it is
        rivals, left = [ids for ids, _ in left], [(ids, grade) for ids, grade in left if ids not in winners]
        if left:
            rounds.append((rivals, [index for index, ids in enumerate(rivals) if ids in winners]))
    return rounds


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
