"""Read, check, split and tokenise graded responses: comparisons, or single responses marked good or bad."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trimtab.config.data import Data
from trimtab.data.codec import Codec
from trimtab.data.content import Content
from trimtab.data.records import Preference, Reader
from trimtab.data.repeats import Repeats
from trimtab.data.sources import DataFile, Sources
from trimtab.data.split import is_held_out, prompt_id
from trimtab.data.tables import blaming
from trimtab.data.tally import Report, Tally
from trimtab.data.token_tables import COMPARISONS, TableWriter
from trimtab.data.truncation import Fitted, fit, fit_comparison
from trimtab.data.turns import Demonstration, encode_turn, is_partly_unrendered, marked
from trimtab.errors import InputError

log = logging.getLogger(__name__)

COMPARISON_REMARKS = ("truncated", "no_prompt", "duplicates", "contradictions")


@dataclass
class ComparisonWriter:
    data: Data
    sources: Sources
    reader: Reader
    codec: Codec
    policy_data: str | None = None  # "preferences" or "feedback" if the policy learns from them, and not a reward model

    def write(self, labels: list[DataFile], folder: Path) -> Report:
        """Write train.parquet and validation.parquet. `labels` are the `label` stage's comparisons, if it has run."""
        data, held_count, good_count = self.data, 0, 0
        role = "feedback" if self.policy_data == "feedback" else "preferences"
        source = getattr(data, role)
        writer = self if source else replace(self, reader=Reader({}))
        tally = Tally(f"data.{role}" if source else "label", COMPARISON_REMARKS)
        trained_on: set[int] = set()
        with (
            TableWriter(folder / "train.parquet", COMPARISONS) as train,
            TableWriter(folder / "validation.parquet", COMPARISONS) as validation,
        ):
            for prompt, comparisons in writer._comparisons(self.sources.data(source) if source else labels, tally):
                # An empty prompt has nothing to give away, so its rows are split one by one.
                held = not data.validation and is_held_out(prompt or str(comparisons), data.validation_share)
                held_count += held
                good_count += not held and bool(comparisons[0]["best"])
                for comparison in comparisons:
                    (validation if held else train).add(**comparison, prompt_id=prompt_id(prompt))
                if data.validation and prompt:
                    trained_on.add(prompt_id(prompt))
            report = {role: tally.close(data.max_dropped_share) | {"held_out": held_count}}
            if data.validation:
                report["validation"] = self._write_validation(data.validation, validation, trained_on)
        if role == "feedback" and good_count in (0, train.count):
            raise InputError(
                f"{source}: {good_count} of the {train.count} training rows are marked good. Add rows of both labels."
            )
        if not (train.count and validation.count):
            log.warning("There are too few prompts to hold any out, so accuracy is that on the training data.")
            report[role]["held_out"] = 0
        return report

    def check_validation(self, source: str, folder: Path) -> Report:
        with TableWriter(folder / "validation.parquet", COMPARISONS) as table:
            return {"validation": self._write_validation(source, table, set())}

    def _write_validation(self, source: str, table: TableWriter, trained_on: set[int]) -> dict[str, Any]:
        tally = Tally("data.validation", (*COMPARISON_REMARKS, "overlap"))
        for prompt, comparisons in self._comparisons(self.sources.data(source), tally, trained_on):
            for comparison in comparisons:
                table.add(**comparison, prompt_id=prompt_id(prompt))
        return tally.close(self.data.max_dropped_share)

    def _comparisons(
        self, files: list[DataFile], tally: Tally, trained_on: Collection[int] = ()
    ) -> Iterator[tuple[Content, list[dict[str, Any]]]]:
        reader, repeats, is_feedback = self.reader, Repeats(), self.policy_data == "feedback"
        for row, preference in reader.feedback(files) if is_feedback else reader.preferences(files):
            prompt, responses, grades = preference
            with blaming(row):
                sequences, prompt_length = self._encoded(preference)
                unrendered = is_partly_unrendered(self.codec, prompt, responses) and "unrendered"
            if is_feedback:
                [ids] = sequences
                fitted = [
                    (
                        fit(self.codec, ids[:prompt_length], [ids[prompt_length:]], self.data.max_length),
                        [0] * int(grades[0]),
                    )
                ]
            else:
                fitted = [
                    (fit_comparison(self.codec, rivals, self.data.max_length), best)
                    for rivals, best in _rounds(sequences, preference)
                ]
            if reader.has_blank_side(row) or (is_feedback and not str(responses[0]).strip()):
                tally.drop(row, "empty response")
            elif not fitted:
                tally.drop(row, "identical or tied responses" if sequences[1:] else "having only one response")
            elif any(_hides_the_best(*each) for each in fitted):
                tally.drop(row, "responses that differ only past max_length")
            else:
                cut = any(each.truncated for each, _ in fitted) and "truncated"
                leaks = bool(trained_on) and prompt_id(prompt) in trained_on and "overlap"
                bare = not prompt and (is_feedback or not reader.has(row, "prompt")) and "no_prompt"
                remarks = (cut, leaks, bare, unrendered, repeats.note(preference))
                tally.keep(row, preference._asdict(), max(map(len, sequences)), *remarks)
                if tally.rendered is None:
                    trained = [place >= prompt_length for place in range(len(sequences[0]))]
                    tally.rendered = marked(self.codec, Demonstration(sequences[0], trained))
                yield prompt, [{"shared": each.shared, "tails": each.tails, "best": best} for each, best in fitted]

    def _encoded(self, preference: Preference) -> tuple[list[list[int]], int]:
        """Return each response's whole sequence, and the place of the first token that earns loss in the first."""
        if self.policy_data:
            turns = [encode_turn(self.codec, preference.prompt, response) for response in preference.responses]
            return [turn.prompt + turn.response for turn in turns], len(turns[0].prompt)
        sequences = [self.codec.scored_ids(preference.prompt, response) for response in preference.responses]
        return sequences, len(sequences[0]) - 1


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
