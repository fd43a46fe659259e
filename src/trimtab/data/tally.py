"""Count the rows that are kept, cut and dropped, and remember where the first of them lie."""

import json
import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from trimtab.data.rows import Row
from trimtab.data.survey import Survey
from trimtab.errors import InputError

log = logging.getLogger(__name__)

PLACES = 10
REMARKS = {
    "truncated": "were cut to fit data.max_length, or to leave the model room for a response",
    "no_prompt": "have no prompt; if it is in a column of another name, set data.columns: {prompt: NAME}",
    "unrendered": "hold tools, reasoning or a system turn that the chat template leaves out; see data.chat_template",
    "odd_role": "have a message whose role is not system, user, assistant or tool; it reaches the template as it is",
    "odd_spaces": "part most words with non-breaking spaces, which give other tokens than spaces do; they are kept",
    "reasoning": "hold reasoning, which is removed before a reward model reads them",
    "prefilled": "close with an assistant turn, which the model continues; to remove it, set data.prefill: false",
    "answered": "close with a whole answer, which is removed; to have it continued, set data.prefill: true",
    "duplicates": "repeat an earlier comparison, and count twice",
    "contradictions": "contradict an earlier comparison of the same responses; both are kept",
    "overlap": "have a prompt that overlaps with training; they are kept, so accuracy may look better than it is",
}


@dataclass
class Tally:
    name: str  # the config key
    remarks: tuple[str, ...] = ("truncated",)  # those that this data is checked for
    survey: Survey | None = None  # None where the rows are those of other data, which reports on them
    example: Any = None
    rendered: str | None = None  # the example as the model reads it
    removed: str | None = None  # the first reasoning that the model does not read
    lengths: Counter[int] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)  # what is dropped, but is no row of data
    remarked: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def keep(self, row: Row, parsed: Any, length: int, *remarks: str | bool | None) -> None:
        """`length` is in tokens, before any cut. Remarks that are false do not count."""
        self.example = self.example if self.lengths else parsed
        self.lengths[length] += 1
        if self.survey:
            self.survey.note(row)
            remarks = (*remarks, _has_odd_spaces(parsed) and "odd_spaces")
        for remark in filter(None, dict.fromkeys([*remarks, *(row.remarks if self.survey else ())])):
            self._count(self.remarked, str(remark), row)

    def drop(self, row: Row, reason: str) -> None:
        if self.survey:
            self.survey.note(row)
        self._count(self.dropped, reason, row)

    def leave_out(self, row: Row, reason: str) -> None:
        self._count(self.left_out, reason, row)

    def close(self, max_dropped_share: float) -> dict[str, Any]:
        reading = self.survey.close(self.name) if self.survey else {}
        dropped = self.dropped + self.left_out
        reasons = "; ".join(f"{n} for {reason} (first at {self.places[reason][0]})" for reason, n in dropped.items())
        rows = self.lengths.total()
        if not (total := rows + self.dropped.total()):
            raise InputError(f"{self.name} has no rows{reasons and f', having dropped {reasons}'}. Check the file.")
        if not rows or self.dropped.total() > max_dropped_share * total:
            raise InputError(
                f"{self.name}: too many of its {total} rows were dropped: {reasons}. "
                "Mend them, or raise data.max_dropped_share."
            )
        if reasons:
            log.warning("%s: of %d rows, dropped %s.", self.name, total, reasons)
        for remark, count in self.remarked.items():
            first = self.places[remark][0]
            log.warning("%s: %d of %d rows %s (first at %s).", self.name, count, rows, REMARKS[remark], first)
        return {
            "rows": rows,
            "dropped": dict(dropped),
            **{remark: self.remarked[remark] for remark in (*self.remarks, *self.remarked)},
            "places": dict(self.places),
            "tokens": {f"p{share}": self._percentile(share) for share in (50, 90, 99, 100)},
            "example": self.example,
            "rendered": self.rendered,
            **({"removed": self.removed} if self.removed else {}),
            **reading,
        }

    def _count(self, counter: Counter[str], what: str, row: Row) -> None:
        counter[what] += 1
        if counter[what] <= PLACES:
            self.places[what].append(row.where)

    def _percentile(self, share: int) -> int:
        lengths, wanted = sorted(self.lengths), share * self.lengths.total() / 100
        reached = accumulate(self.lengths[length] for length in lengths)
        return next(length for length, count in zip(lengths, reached, strict=True) if count >= wanted)


def _has_odd_spaces(parsed: Any) -> bool:
    """Text from the web often holds a few non-breaking spaces, so only a majority of them counts."""
    text = json.dumps(parsed, ensure_ascii=False, separators=(",", ":"))
    return text.count("\N{NO-BREAK SPACE}") > text.count(" ")


Report = dict[str, dict[str, Any]]  # what `Tally.close` returns, by the data's role
