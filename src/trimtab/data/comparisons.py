"""Read, check, split and tokenise graded responses: comparisons, or single responses marked good or bad."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.config.data import Data
from trimtab.data.codec import Codec
from trimtab.data.content import Content, Response, as_message, shared_length, without_reasoning
from trimtab.data.leaks import aliases
from trimtab.data.records import Preference, Reader
from trimtab.data.repeats import Repeats
from trimtab.data.roles import Exchange, Part, Roles
from trimtab.data.rows import Row, blaming
from trimtab.data.sources import DataFile, Sources
from trimtab.data.tally import Report, Tally
from trimtab.data.token_tables import COMPARISONS, TableWriter
from trimtab.data.truncation import Fitted, fit, fit_comparison, leaving_room
from trimtab.data.turns import Demonstration, encode_turn, is_partly_unrendered, marked
from trimtab.errors import InputError

log = logging.getLogger(__name__)

COMPARISON_REMARKS = ("truncated", "no_prompt", "duplicates", "contradictions")
ONLY_REASONING = "responses that differ only in their reasoning, which is removed before a reward model reads them"


@dataclass
class ComparisonWriter:
    data: Data
    sources: Sources
    reader: Reader
    codec: Codec
    policy_data: str | None = None  # "preferences" or "feedback" if the policy learns from them, and not a reward model

    def write(self, labels: list[DataFile], folder: Path, purpose: str = "") -> Report:
        """Write train.parquet and validation.parquet. `labels` are the `label` stage's comparisons, if it has run."""
        role, roles = "feedback" if self.data.feedback else "preferences", Roles(self.data, self.sources, self.reader)
        report, good, template = {}, Counter[bool](), self.data.prompt_template
        with (
            TableWriter(folder / "train.parquet", COMPARISONS) as train,
            TableWriter(folder / "validation.parquet", COMPARISONS) as validation,
        ):
            for part in [Part(role, labels)] * bool(labels) + roles.parts(role):
                is_label, held_count = part.files is labels, 0
                reader = Reader({}) if is_label else self.reader  # data.columns names the user's columns
                name = "label" if is_label else f"data.{part.name}"
                tally = Tally(name + purpose, COMPARISON_REMARKS, reader.survey(part.files))
                for exchange, held, comparisons in self._comparisons(roles.sided(part, tally, reader), tally):
                    held_count += held
                    good[held] += bool(comparisons[0]["best"])
                    known_by = {"prompt_id": roles.key(exchange), "aliases": aliases(exchange, template)}
                    for comparison in comparisons:
                        (validation if held else train).add(**comparison, **known_by)
                report[part.name] = tally.close(self.data.max_dropped_share) | {"held_out": held_count}
        good_count, count = (good[False], train.count) if train.count else (good[True], validation.count)
        if role == "feedback" and good_count in (0, count):
            raise InputError(
                f"{self.data.feedback}: {good_count} of the {count} training rows are marked good. "
                "Add rows of both labels."
            )
        if role in report and not (train.count and validation.count) and not self.data.validation:
            log.warning("There are too few prompts to hold any out, so accuracy is that on the training data.")
            report[role]["held_out"] = 0
        return report

    def _comparisons(
        self, exchanges: Iterable[tuple[Exchange, bool]], tally: Tally
    ) -> Iterator[tuple[Exchange, bool, list[dict[str, Any]]]]:
        """Yield each row that can be learned from, whether it is held out, and the comparisons that it makes."""
        repeats, is_feedback = Repeats(), bool(self.data.feedback)
        for exchange, held in exchanges:
            row, prompt, responses, grades = exchange
            preference = Preference(prompt, responses, list(grades))
            if flaw := row.flaw or _lack(responses, is_feedback):
                tally.drop(row, flaw)
                continue
            with blaming(row):
                turns, answers = self.codec.exchange_as_read(prompt, responses)
                sequences, prompt_length = self._encoded(row, turns, answers)
                length = max(map(len, sequences))
                if (shorter := leaving_room(self.codec, turns, length, self.data.max_length)) != turns:
                    sequences, prompt_length = self._encoded(row, shorter, answers)
                unrendered = is_partly_unrendered(self.codec, turns, answers) and "unrendered"
            fitted = self._fitted(Preference(turns, answers, preference.grades), sequences, prompt_length)
            reasoning = "" if self.policy_data else next(filter(None, map(_reasoning, responses)), "")
            tally.removed = tally.removed or reasoning
            if not fitted:
                is_hidden = reasoning and len(set(grades)) > 1 and any(each != responses[0] for each in responses)
                tally.drop(row, ONLY_REASONING if is_hidden else "identical or tied responses")
            elif any(_hides_the_best(*each) for each in fitted):
                tally.drop(row, "responses that differ only past max_length")
            else:
                cut = (shorter != turns or any(each.truncated for each, _ in fitted)) and "truncated"
                repeat = repeats.note(prompt, list(map(str, responses)), preference.grades)
                bare = is_feedback and not prompt and "no_prompt"
                remarks = (cut, bare, unrendered, reasoning and "reasoning", repeat)
                tally.keep(row, preference._asdict(), length, *remarks)
                tally.rendered = tally.rendered or self._rendered(fitted[0][0], prompt_length)
                yield exchange, held, [_as_row(*each, prompt_length) for each in fitted]

    def _encoded(self, row: Row, prompt: Content, responses: Sequence[Response]) -> tuple[list[list[int]], int]:
        """Return each response's whole sequence, and the place of the first token that earns loss in the first."""
        ended = zip(responses, _finished(row, len(responses)), strict=True)
        if self.policy_data:
            turns = [encode_turn(self.codec, prompt, response, is_finished) for response, is_finished in ended]
            return [turn.prompt + turn.response for turn in turns], len(turns[0].prompt)
        sequences = [self.codec.scored_ids(prompt, response, is_finished) for response, is_finished in ended]
        return sequences, shared_length([self.codec.encode(prompt), sequences[0][:-1]])

    def _fitted(
        self, preference: Preference, sequences: list[list[int]], prompt_length: int
    ) -> list[tuple[Fitted, list[int]]]:
        """Return the comparisons that a row makes, cut to the limit, each with the indexes of its best responses."""
        codec, limit, is_chat = self.codec, self.data.max_length, not isinstance(preference.prompt, str)
        if self.data.feedback:
            [ids], [grade] = sequences, preference.grades
            return [(fit(codec, ids[:prompt_length], [ids[prompt_length:]], limit, is_chat), [0] * int(grade))]
        rounds = _rounds(sequences, preference)
        return [(fit_comparison(codec, rivals, limit, is_chat), best) for rivals, best in rounds]

    def _rendered(self, fitted: Fitted, prompt_length: int) -> str:
        """Return the first response after its prompt, as the model reads them once they are cut."""
        ids = fitted.shared + fitted.tails[0]
        first = prompt_length - fitted.lost if self.policy_data else len(ids)  # a reward model has no loss by token
        return marked(self.codec, Demonstration(ids, [place >= first for place in range(len(ids))]))


def _as_row(fitted: Fitted, best: list[int], prompt_length: int) -> dict[str, Any]:
    common = len(fitted.shared) - (prompt_length - fitted.lost)
    # At least one token stays the prompt, even if a cut has taken all of the real one.
    return {
        "shared": fitted.shared,
        "tails": fitted.tails,
        "best": best,
        "common": max(0, min(common, len(fitted.shared) - 1)),
    }


def _lack(responses: Sequence[Response], is_feedback: bool) -> str | None:
    if is_feedback:
        return None if str(responses[0]).strip() else "empty response"
    return None if responses[1:] else "having only one response" if responses else "having no response"


def _finished(row: Row, count: int) -> list[bool]:
    """The `label` stage says which of its samples ended. Any other response is taken to be whole."""
    finished = row.plain.get("finished")
    if row.plain.get("labelled_by") != "model" or not isinstance(finished, list) or len(finished) != count:
        return [True] * count
    row.uses["finished"] = "whether each response ended"
    return finished


def _reasoning(response: Response) -> str:
    message = as_message(response)
    return message.get("reasoning_content") or message["content"].removesuffix(without_reasoning(message["content"]))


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
