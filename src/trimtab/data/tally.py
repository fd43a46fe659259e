"""Record how a file was read: what became of each column, and how many rows were kept, cut and dropped."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, islice
from pathlib import PurePosixPath
from typing import Any

from trimtab.data.folders import held_out_splits
from trimtab.data.rows import MAX_COLUMNS, Row, plain_name
from trimtab.errors import InputError

log = logging.getLogger(__name__)

PLACES = 10
REMARKS = {
    "truncated": "were cut to fit data.max_length, or to leave the model room for a response",
    "no_prompt": "have no prompt; if it is in a column of another name, set data.columns: {prompt: NAME}",
    "unread": "have messages with fields that trimtab does not read: {fields}",
    "unrendered": "have messages with fields that the chat template leaves out: {fields}; see data.chat_template",
    "trailing": "go on after their last answer; those turns are not used",
    "odd_role": "have a message whose role is not system, user, assistant or tool; it reaches the template as it is",
    "odd_spaces": "part most words with non-breaking spaces, which give other tokens than spaces do; they are kept",
    "reasoning": "hold reasoning, which is removed before a reward model reads them",
    "prefilled": "close with an assistant turn, which the model continues; to remove it, set data.prefill: false",
    "answered": "close with a whole answer, which is removed; to have it continued, set data.prefill: true",
    "duplicates": "repeat an earlier comparison, and count twice",
    "contradictions": "contradict an earlier comparison of the same responses; both are kept",
}
# Few templates write these, since a result follows its call. So they are counted, but draw no warning.
LINKS = {"tool_calls.id", "tool_call_id", "tool name"}

_PROMPT_WORDS = re.compile(
    r"(?<![a-z])(system|context|history|instruction|input|prompt|question|query|problem|passage|paragraph|document"
    r"|article|background|persona|preamble|scenario|premise|prefix|message|conversation|dialog|dialogue|post|title"
    r"|choices|options|^text$)s?(text|prompt|message)?(?![a-z])"
)
_METADATA = re.compile(r"(ids?|idx|index|type|kind|source|name|hash|url|date|lang|language|category|metadata|key)$")


@dataclass
class Survey:
    files: Sequence[str]
    otherwise: str = "not used"  # what becomes of a column that has no role
    warns: bool = True  # false if the config says that no column is context
    layouts: Counter[str] = field(default_factory=Counter)
    roles: dict[str, str | None] = field(default_factory=dict)  # by column
    spellings: dict[str, str] = field(default_factory=dict)  # each column's name as the file has it
    suspects: dict[str, str] = field(default_factory=dict)  # where each prompt-like column first held unread text

    def note(self, row: Row) -> None:
        self.layouts[row.layout] += 1
        if len(self.roles) < MAX_COLUMNS and not row.plain.keys() <= self.roles.keys():
            self.spellings = {plain_name(name): name for name in row.cells} | self.spellings
            columns = (name for name, cell in row.plain.items() if cell != [] or "." not in name)
            self.roles |= {name: self.roles.get(name) for name in columns}
        self.roles |= {name: role for name, role in row.uses.items() if name in self.roles}
        for name in (row.plain.keys() - row.uses.keys() - self.suspects.keys()) if self.warns else ():
            if name in self.roles and _is_prompt_like(name) and _adds_text(row, name):
                self.suspects[name] = row.where

    def close(self, key: str) -> dict[str, Any]:
        """Give the warnings, and return the report. `key` is the config key that names the data."""
        for name in filter(self.suspects.__contains__, self.roles):
            log.warning(
                "%s: the column %s looks like part of the prompt, but the model does not read it (first at %s). "
                "To add it, set data.columns: {context: %s}, or give it the role prompt, system or history. "
                "If it is no such part, set data.columns: {context: null}.",
                *(key, self.spellings.get(name, name), self.suspects[name], self.spellings.get(name, name)),
            )
        if pooled := held_out_splits({name: f"/{PurePosixPath(name).name.lower()}" for name in self.files}):
            log.warning("%s: %s looks like a test split, but the pattern matches it, so it is read.", key, pooled[0])
        holders = {name.partition(".")[0] for name in self.roles if "." in name}
        columns = {
            self.spellings.get(name, name): role or self.otherwise
            for name, role in self.roles.items()
            if role or name not in holders
        }
        layout = "; ".join(name for name, _ in self.layouts.most_common())
        return {"files": list(self.files), "layout": layout, "columns": columns}


@dataclass
class Tally:
    name: str  # the config key
    remarks: tuple[str, ...] = ("truncated",)  # those that this data is checked for
    survey: Survey | None = None  # None where the rows are those of other data, which reports on them
    example: Any = None
    rendered: str | None = None  # the example as the model reads it
    removed: str | None = None  # the first reasoning that the model does not read
    skipped: int = 0  # rows that this run does not use: old ones, and those that a weight below 1 passes over
    lengths: Counter[int] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)  # what is dropped, but is no row of data
    remarked: Counter[str] = field(default_factory=Counter)
    fields: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # lost ones, by remark
    places: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def keep(self, row: Row, parsed: Any, length: int, *remarks: str | bool | None) -> None:
        """`length` is in tokens, before any cut. Remarks that are false do not count."""
        self.example = self.example if self.lengths else parsed
        self.lengths[length] += 1
        if self.survey:
            self.survey.note(row)
            remarks = (*remarks, _has_odd_spaces(parsed) and "odd_spaces")
        for loss, names in (("unread", row.unread if self.survey else ()), ("unrendered", row.unrendered)):
            if names and len(self.fields[loss]) < MAX_COLUMNS:
                self.fields[loss].update(row.field_names.get(name, name) for name in sorted(names))
            remarks = (*remarks, not LINKS.issuperset(names) and loss)
        for remark in filter(None, dict.fromkeys([*remarks, *(row.remarks if self.survey else ())])):
            self._count(self.remarked, str(remark), row)

    def drop(self, row: Row, reason: str) -> None:
        if self.survey:
            self.survey.note(row)
        # Many of a tree's questions have one reply or none, which is no fault of the file.
        self._count(self.left_out if row.tree else self.dropped, reason, row)

    def leave_out(self, row: Row, reason: str) -> None:
        self._count(self.left_out, reason, row)

    def close(self, max_dropped_share: float, may_be_empty: bool = False) -> dict[str, Any]:
        reading = self.survey.close(self.name) if self.survey else {}
        dropped = self.dropped + self.left_out
        reasons = "; ".join(f"{n} for {reason} (first at {self.places[reason][0]})" for reason, n in dropped.items())
        rows = self.lengths.total()
        if not (total := rows + self.skipped + self.dropped.total()) and not may_be_empty:
            raise InputError(f"{self.name} has no rows{reasons and f', having dropped {reasons}'}. Check its source.")
        if total == self.dropped.total() > 0 or self.dropped.total() > max_dropped_share * total:
            raise InputError(
                f"{self.name}: too many of its {total} rows were dropped: {reasons}. "
                "Mend them, or raise data.max_dropped_share."
            )
        if reasons:
            log.warning("%s: of %d rows, dropped %s.", self.name, total, reasons)
        for remark, count in self.remarked.items():
            first, what = (
                self.places[remark][0],
                REMARKS[remark].replace("{fields}", _listed(self.fields.get(remark, {}))),
            )
            log.warning("%s: %d of %d rows %s (first at %s).", self.name, count, rows, what, first)
        return {
            "rows": rows,
            "dropped": dict(dropped),
            **({"skipped": self.skipped} if self.skipped else {}),
            **{remark: self.remarked[remark] for remark in (*self.remarks, *self.remarked)},
            **{f"{remark}_fields": dict(names) for remark, names in self.fields.items()},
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
        return next((length for length, count in zip(lengths, reached, strict=True) if count >= wanted), 0)


def _listed(fields: dict[str, int]) -> str:
    return ", ".join(f"{name} in {count}" for name, count in islice(fields.items(), 20)) + ", ..." * (len(fields) > 20)


def _has_odd_spaces(parsed: Any) -> bool:
    """Text from the web often holds a few non-breaking spaces, so only a majority of them counts."""
    text = json.dumps(parsed, ensure_ascii=False, separators=(",", ":"))
    return text.count("\N{NO-BREAK SPACE}") > text.count(" ")


Report = dict[str, dict[str, Any]]  # what `Tally.close` returns, by the data's role


def reading_lines(report: dict[str, Any]) -> Iterator[str]:
    """Say in words how the data of one report was read."""
    if "layout" in report:
        files = report["files"]
        yield f"files: {', '.join(files[:20])}{f', and {len(files) - 20} more' if files[20:] else ''}"
        yield f"layout: {report['layout']}"
        by_fate: dict[str, list[str]] = {}
        for column, fate in report["columns"].items():
            by_fate.setdefault(fate, []).append(column)
        yield "columns: " + "; ".join(f"{', '.join(columns)} -> {fate}" for fate, columns in by_fate.items())
    for remark, fate in (("unread", "trimtab does not read"), ("unrendered", "the chat template leaves out")):
        if fields := report.get(f"{remark}_fields"):
            yield f"fields of messages that {fate}, with their rows: {_listed(fields)}"
    if removed := report.get("removed"):
        yield f"reasoning that the model does not read, for example: {removed[:300]!r}"


@lru_cache(MAX_COLUMNS)
def _is_prompt_like(name: str) -> bool:
    own = name.rpartition(".")[2]
    return bool(_PROMPT_WORDS.search(own)) and not _METADATA.fullmatch(re.split(r"[^a-z]+", own)[-1])


def _adds_text(row: Row, name: str) -> bool:
    """Return whether a column holds words that no column in use holds too."""
    if any(other.startswith(f"{name}.") for other in row.uses):
        return False
    used = [text for column in row.uses for text in _texts(row.plain.get(column))]
    own, whole = list(islice(_texts(row.plain[name]), 100)), "\n".join(used)
    if name == "text" and used and all(used[0] in text for text in own):  # a ready-made copy of the row, as in Alpaca
        return False
    return any(text not in whole and re.search(r"[^\W\d]", text) for text in own)


def _texts(cell: Any) -> Iterator[str]:
    if isinstance(cell, str):
        yield cell.strip()
    elif isinstance(cell, list):
        yield from (text for each in cell for text in _texts(each))
    elif isinstance(cell, dict):
        yield from (text for key, each in cell.items() if key not in ("role", "from", "type") for text in _texts(each))
