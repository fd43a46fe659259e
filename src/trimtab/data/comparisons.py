"""Read, check, split and tokenise graded responses: comparisons, or single responses marked good or bad."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.config.data import Data
from trimtab.data.codec import Codec
from trimtab.data.content import Content, Response, as_context, is_empty, shared_length, turns_of, without_reasoning
from trimtab.data.leaks import aliases
from trimtab.data.records import Preference, Reader
from trimtab.data.repeats import Repeats
from trimtab.data.roles import OVERLAP, Exchange, OldRows, Part, Roles
from trimtab.data.rows import Row, blaming
from trimtab.data.sources import DataFile, Sources
from trimtab.data.tally import Report, Tally
from trimtab.data.token_tables import COMPARISONS, TableWriter
from trimtab.data.truncation import Fitted, fit, fit_comparison, leaving_room
from trimtab.data.turns import NOT_LEARNED, Demonstration, check_thinking, encode_response, marked
from trimtab.data.unrendered import unrendered_fields
from trimtab.errors import InputError

log = logging.getLogger(__name__)

COMPARISON_REMARKS = ("truncated", "no_prompt", "duplicates", "contradictions")
ONLY_REASONING = "responses that differ only in their reasoning, which is removed before a reward model reads them"


class Round(NamedTuple):
    """One comparison, cut to the limit."""

    fitted: Fitted
    best: list[int]
    trained: list[list[bool]]  # for each tail

    @classmethod
    def of(cls, fitted: Fitted, best: list[int], rivals: list[Demonstration]) -> "Round":
        start, pairs = fitted.lost + len(fitted.shared), zip(rivals, fitted.tails, strict=True)
        return cls(fitted, best, [rival.trained[start : start + len(tail)] for rival, tail in pairs])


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
        report: Report = {}
        good, template = Counter[bool](), self.data.prompt_template
        with (
            TableWriter(folder / "train.parquet", COMPARISONS) as train,
            TableWriter(folder / "validation.parquet", COMPARISONS) as validation,
        ):
            for part in [Part(role, labels)] * bool(labels) + roles.parts(role):
                is_label, held_count = part.files is labels, 0
                reader = Reader({}) if is_label else self.reader  # data.columns names the user's columns
                name = "label" if is_label else f"data.{part.name}"
                tally = Tally(name + purpose, COMPARISON_REMARKS, reader.survey(part.files))
                rows = (
                    roles.sided(part, tally, reader) if is_label else roles.chosen(part, tally, reader, self._old_rows)
                )
                for exchange, held, comparisons in self._comparisons(rows, tally):
                    held_count += held
                    good[held] += bool(comparisons[0]["best"]) * exchange.copies
                    known_by = {"prompt_id": roles.key(exchange), "aliases": aliases(exchange, template)}
                    table = validation if held else train
                    for comparison in comparisons:
                        table.add(exchange.copies, **comparison, **known_by, source=exchange.source_name)
                report[part.name] = tally.close(self.data.max_dropped_share) | {"held_out": held_count}
        if "validation" in report:
            report["validation"]["overlap"] = report.get(role, {}).get("dropped", {}).get(OVERLAP, 0)
        good_count, count = (good[False], train.count) if train.count else (good[True], validation.count)
        if role == "feedback" and good_count in (0, count):
            raise InputError(
                f"data.feedback: {good_count} of the {count} training rows are marked good. Add rows of both labels."
            )
        if role in report and not (train.count and validation.count) and not self.data.validation:
            log.warning("There are too few prompts to hold any out, so accuracy is that on the training data.")
            report[role]["held_out"] = 0
        return report

    @property
    def _old_rows(self) -> OldRows:
        """A reward model is tested on all old rows, and trained on all unless it goes on from the champion's."""
        start = self.sources.start
        return "replayed" if self.policy_data else "replayed or held out" if start and start.reward else "all"

    def _comparisons(
        self, exchanges: Iterable[tuple[Exchange, bool]], tally: Tally
    ) -> Iterator[tuple[Exchange, bool, list[dict[str, Any]]]]:
        """Yield each row that can be learned from, whether it is held out, and the comparisons that it makes."""
        repeats, is_feedback = Repeats(), bool(self.data.feedback)
        for exchange, held in exchanges:
            row, prompt, responses, grades, *_ = exchange
            preference = Preference(prompt, responses, list(grades))
            if flaw := row.flaw or _lack(responses, is_feedback):
                tally.drop(row, flaw)
                continue
            with blaming(row):
                turns, answers = self.codec.exchange_as_read(prompt, responses)
                sequences, prompt_length = self._encoded(row, turns, answers)
                length = max(len(each.ids) for each in sequences)
                if (shorter := leaving_room(self.codec, turns, length, self.data.max_length)) != turns:
                    sequences, prompt_length = self._encoded(row, shorter, answers)
                row.unrendered = unrendered_fields(self.codec.chat, as_context(turns), answers)
            if not all(any(each.trained) for each in sequences):
                tally.drop(row, NOT_LEARNED)
                continue
            fitted = self._fitted(Preference(turns, answers, preference.grades), sequences, prompt_length)
            reasoning = "" if self.policy_data else next(filter(None, map(_reasoning, responses)), "")
            tally.removed = tally.removed or reasoning
            if not fitted:
                is_hidden = reasoning and len(set(grades)) > 1 and any(each != responses[0] for each in responses)
                tally.drop(row, ONLY_REASONING if is_hidden else "identical or tied responses")
            elif any(map(_hides_the_best, fitted)):
                tally.drop(row, "responses that differ only past max_length")
            else:
                cut = (shorter != turns or any(each.fitted.truncated for each in fitted)) and "truncated"
                repeat = repeats.note(prompt, list(map(str, responses)), preference.grades)
                bare = is_feedback and not prompt and "no_prompt"
                remarks = (cut, bare, reasoning and "reasoning", repeat)
                tally.keep(row, preference._asdict(), length, *remarks)
                tally.rendered = tally.rendered or self._rendered(fitted[0].fitted, sequences[0])
                yield exchange, held, [_as_row(each, prompt_length) for each in fitted]

    def _encoded(self, row: Row, prompt: Content, responses: Sequence[Response]) -> tuple[list[Demonstration], int]:
        """Return each response's whole sequence, and the place of the first token that earns loss in the first."""
        ended = zip(responses, _finished(row, len(responses)), strict=True)
        if self.policy_data:
            check_thinking(self.codec, as_context(prompt), responses)
            rows = [encode_response(self.codec, prompt, response, is_finished) for response, is_finished in ended]
            return rows, [*rows[0].trained, True].index(True)
        sequences = [self.codec.scored_ids(prompt, response, is_finished) for response, is_finished in ended]
        rows = [Demonstration(ids, [True] * len(ids)) for ids in sequences]  # a reward model reads every token
        return rows, shared_length([self.codec.encode(prompt), sequences[0][:-1]])

    def _fitted(self, preference: Preference, sequences: list[Demonstration], prompt_length: int) -> list[Round]:
        """Return the comparisons that a row makes."""
        codec, limit, is_chat = self.codec, self.data.max_length, not isinstance(preference.prompt, str)
        if self.data.feedback:
            [(ids, _)], [grade] = sequences, preference.grades
            fitted = fit(codec, ids[:prompt_length], [ids[prompt_length:]], limit, is_chat)
            return [Round.of(fitted, [0] * int(grade), sequences)]
        return [
            Round.of(fit_comparison(codec, [each.ids for each in rivals], limit, is_chat), best, rivals)
            for rivals, best in _rounds(sequences, preference)
        ]

    def _rendered(self, fitted: Fitted, whole: Demonstration) -> str:
        """Return the first response after its prompt, as the model reads them once they are cut."""
        ids = fitted.shared + fitted.tails[0]
        trained = whole.trained[fitted.lost :][: len(ids)]
        # A reward model has no loss by token.
        return marked(self.codec, Demonstration(ids, trained if self.policy_data else [False] * len(ids)))


def _as_row(round_: Round, prompt_length: int) -> dict[str, Any]:
    fitted, best, trained = round_
    common = len(fitted.shared) - (prompt_length - fitted.lost)
    # At least one token stays the prompt, even if a cut has taken all of the real one.
    return {
        "shared": fitted.shared,
        "tails": fitted.tails,
        "best": best,
        "common": max(0, min(common, len(fitted.shared) - 1)),
        "trained": None if all(map(all, trained)) else trained,
    }


def _lack(responses: Sequence[Response], is_feedback: bool) -> str | None:
    if is_feedback:
        return "empty response" if is_empty(responses[0]) else None
    return None if responses[1:] else "having only one response" if responses else "having no response"


def _finished(row: Row, count: int) -> list[bool]:
    """Traces and the `label` stage say which of their samples ended. Any other response is taken to be whole."""
    finished = row.plain.get("finished")
    is_sampled = row.is_traced or row.plain.get("labelled_by") == "model"
    if not is_sampled or not isinstance(finished, list) or len(finished) != count:
        return [True] * count
    row.uses["finished"] = "whether each response ended"
    return finished


def _reasoning(response: Response) -> str:
    return "".join(
        turn.get("reasoning_content") or turn["content"].removesuffix(without_reasoning(turn["content"]))
        for turn in turns_of(response)
    )


def _rounds(sequences: list[Demonstration], preference: Preference) -> list[tuple[list[Demonstration], list[int]]]:
    """Best-of-k comparisons: the best against all, then the next best against the rest (Plackett-Luce)."""
    left, rounds = list(zip(sequences, preference.grades, strict=True)), []
    while left:
        top = max(grade for _, grade in left)
        winners = [each.ids for each, grade in left if grade == top]  # a copy of a winner is as good as it is
        rivals, left = [each for each, _ in left], [(each, grade) for each, grade in left if each.ids not in winners]
        if left:
            rounds.append((rivals, [index for index, each in enumerate(rivals) if each.ids in winners]))
    return rounds


def _hides_the_best(round_: Round) -> bool:
    """Return whether the cut has left a loser the same as a winner, or a response with no token that counts."""
    (_, tails, *_), best, trained = round_
    winners = [tails[index] for index in best]
    return any(tail in winners for index, tail in enumerate(tails) if index not in best) or not all(map(any, trained))
