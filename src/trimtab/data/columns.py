"""Find a row's layout, and its cells by their role."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from trimtab.config.columns import COLUMN_NAMES, PROMPT_ROLES
from trimtab.data import layouts
from trimtab.data.cells import number, structured
from trimtab.data.layouts import FORMS, Layout
from trimtab.data.messages import is_message
from trimtab.data.rows import MAX_COLUMNS, Row, plain_name
from trimtab.data.tables import read_rows
from trimtab.data.tally import Tally
from trimtab.data.trees import with_trees_unfolded

if TYPE_CHECKING:
    from trimtab.data.sources import DataFile

Names = dict[str, tuple[str, ...]]  # a row's columns, by role

_TEXT_ROLES = ("prompt", "chosen", "rejected", "first", "second", "response", "text")
# These names do not mark a header, since the notes above a table or its own cells may be one of them.
_COMMON_WORDS = {"system", "history", "context", "info", "first", "second", "choice", "labels", "answer", "output"}
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum):?", re.IGNORECASE)
_FIGURE = re.compile(r"[-+$€£]?[\d.,\s]*%?")
_UNIT = re.compile(r"-?|\([a-z ]{1,20}\)|\[[a-z ]{1,20}\]")


@dataclass(frozen=True)
class Fields:
    """A row's cells by role. Reading one records what became of its column."""

    row: Row
    layout: Layout
    names: Names
    renamed: Mapping[str, str | None]

    def has(self, role: str) -> bool:
        return bool(self.names.get(role))

    def column(self, role: str) -> str:
        """Return the first of the role's columns that is not null in this row."""
        names = self.names.get(role, ())
        return next((name for name in names if self.row.plain[name] is not None), names[0] if names else "")

    def peek(self, role: str) -> Any:
        return self.row.plain[self.column(role)] if self.has(role) else None

    def get(self, role: str) -> Any:
        if self.has(role):
            self.row.uses[self.column(role)] = role
        return self.peek(role)

    def need(self, role: str) -> Any:
        if not self.has(role):
            wanted, present = self.renamed.get(role) or role, ", ".join(self.row.cells)[:300] or "nothing"
            raise self.row.error(
                f"it has no {wanted} column, only {present}. Name yours in the config: data.columns: {{{role}: NAME}}."
            )
        return self.get(role)

    def number(self, role: str) -> float:
        return number(self.row, self.column(role), self.need(role))


class Columns:
    """A column is found by its name in `data.columns`, in its layout or among the usual ones, in any letter case."""

    def __init__(self, renamed: Mapping[Any, str | None]) -> None:
        self.renamed = {role: name and plain_name(name) for role, name in renamed.items()}
        every = (*layouts.COMPARISONS, *layouts.DEMONSTRATIONS, *layouts.PROMPTS)
        names = {name for layout in every for role in layout.columns for name in layout.names(role)}
        names |= {name for role, usual in COLUMN_NAMES.items() for name in usual}
        given = set(filter(None, self.renamed.values()))
        self.containers = {name.partition(".")[0] for name in names | given if "." in name}
        self.inner_names = sorted(name for name in names | given if "." in name)
        self.known = (names | self.containers | {"thread"}) - _COMMON_WORDS | given
        self.text_columns = {name for role in _TEXT_ROLES for name in (*COLUMN_NAMES[role], self.renamed.get(role))}
        self._match = lru_cache(256)(self._best_layout)

    def rows(self, files: Iterable["DataFile"], tally: Tally | None = None, trees: bool = True) -> Iterator[Row]:
        """Yield the rows that hold data. A sheet's totals and units do not, and the tally counts them.

        With `trees`, Open Assistant's messages become dialogues, unless the config gives their `text` a role.
        """
        rows = self._data_rows(files, tally)
        return with_trees_unfolded(rows, tally) if trees and "text" not in self.renamed.values() else rows

    def _data_rows(self, files: Iterable["DataFile"], tally: Tally | None) -> Iterator[Row]:
        for row in read_rows(files, self.known):
            if row.unreadable:
                if tally:
                    tally.drop(row, row.unreadable)
            elif not (reason := row.left_out or self.not_data(row)):
                yield row
            elif tally:
                tally.leave_out(row, reason)

    def fields(self, row: Row, among: Sequence[Layout]) -> Fields:
        self._unpack(row)
        layout, names = self._match(tuple(row.plain), among)
        # Parquet pads a row with the columns of other layouts, as nulls. A null prompt or response is a gap, though.
        own, filled = self._match(tuple(name for name, cell in row.plain.items() if cell is not None), among)
        asked = [row.plain[name] for name in names["prompt"] if row.plain[name] is not None]
        lacks_prompt = own is layout and not asked
        lacks_response = own.form in ("dialogue", "text") and any(isinstance(cell, str) for cell in asked)
        if all(filled[role] for role in FORMS[own.form]) and not (lacks_prompt or lacks_response):
            layout, names = own, filled
        row.layout = row.tree or layout.name
        if row.has_twins:
            _check_distinct(row, names)
        return Fields(row, layout, names, self.renamed)

    def not_data(self, row: Row) -> str | None:
        """Return why a sheet's row is not data, if it is not."""
        if row.separator is None or not all(isinstance(cell, str) for cell in row.cells.values()):
            return None
        filled = [cell.strip() for cell in row.cells.values() if cell.strip()]
        words = [cell for cell in filled if not _FIGURE.fullmatch(cell)]
        if len(words) == 1 and words[0] == filled[0] and _TOTAL.fullmatch(words[0]):
            return "being a totals row"
        if row.is_first and not re.search(r"\d", "".join(filled)) and max(map(len, filled)) < 24:
            texts = [cell.strip() for name, cell in row.plain.items() if name in self.text_columns]
            return "being a row of units" if texts and all(map(_UNIT.fullmatch, texts)) else None
        return None

    def _unpack(self, row: Row) -> None:
        """Add the columns inside others, under dotted names. Label Studio's `data` holds the row itself."""
        if isinstance(task := row.plain.get("data"), dict) and isinstance(votes := row.plain.get("annotations"), list):
            del row.plain["data"], row.plain["annotations"]
            row.plain |= Row(row.where, task).plain | {"annotations.result": votes}
        for name in self.containers & row.plain.keys():
            cell = row.plain[name]
            cell = structured(row, cell) if isinstance(cell, str) and re.match(r"\[?\s*\{\s*['\"]", cell) else cell
            entries = cell if isinstance(cell, list) else [cell]
            if not entries:  # it may be a list of any known objects
                row.plain |= {inner: [] for inner in _inside(name, self.inner_names)}
            elif all(isinstance(entry, dict) and not is_message(entry) for entry in entries):
                if len(keys := dict.fromkeys(key for entry in entries for key in entry)) > MAX_COLUMNS:
                    raise row.error(f"its {name} has more than {MAX_COLUMNS:,} keys, the limit. Remove some.")
                for key in keys:
                    inner = [entry.get(key) for entry in entries]
                    row.plain[f"{name}.{plain_name(str(key))}"] = inner if isinstance(cell, list) else inner[0]

    def _best_layout(self, present: tuple[str, ...], among: Sequence[Layout]) -> tuple[Layout, Names]:
        """Return the first layout that has all its roles, and uses the columns that the config names.

        If none is whole, the nearest one is returned, so that the error names what it lacks.
        """
        roles = {role for layout in among for role in FORMS[layout.form]} - {"prompt"}
        named = {role for role in roles if (name := self.renamed.get(role)) and _meant_by(name, present)}

        def merit(candidate: tuple[Layout, Names]) -> tuple[bool, int, int]:
            layout, names = candidate
            found = [role for role in FORMS[layout.form] if names[role]]
            if len(found) < len(FORMS[layout.form]):
                return False, len(found), 0
            return True, len(named.intersection(found)), len(named.intersection(layout.columns))

        fitting = (layout for layout in among if self._fits(layout, present))
        return max(((layout, self._names(layout, present)) for layout in fitting), key=merit)

    def _fits(self, layout: Layout, present: tuple[str, ...]) -> bool:
        """Return whether the row has the layout's own columns, and the config gives them no other meaning."""
        for role in layout.columns:
            own = [name for name in layout.names(role) if name in present]
            given = None if role in PROMPT_ROLES or own == ["sample0"] else self.renamed.get(role)
            if not own or (given and _meant_by(given, present) and not (_meant_by(given, own) or _inside(given, own))):
                return False
        return True

    def _names(self, layout: Layout, present: tuple[str, ...]) -> Names:
        """Return the row's columns for each role. No column plays two, unless the layout says so."""
        names: Names = {}
        spoken_for = {self.renamed.get(role) for role in PROMPT_ROLES[1:]}
        for role in dict.fromkeys([*FORMS[layout.form], *layout.columns, *COLUMN_NAMES]):
            own, usual = layout.names(role), COLUMN_NAMES.get(role, ())
            others = [name for name in usual if name not in spoken_for]
            wanted = [*own, *others] if role == "prompt" or not own else list(own)
            if role in self.renamed:
                given = self.renamed[role]
                wanted = [*_inside(given, wanted), *_meant_by(given, present), *own, usual[0]] if given else []
            taken = {name for each in names.values() for name in each if name not in own}
            # A column that holds others stands for them, and has no role itself.
            holders = {name.partition(".")[0] for name in wanted if "." in name and name in present}
            names[role] = tuple(dict.fromkeys(n for n in wanted if n in present and n not in taken | holders))
        return names


def _meant_by(given: str, names: Sequence[str]) -> list[str]:
    """Return the columns that a name in `data.columns` means: itself, then those of that name inside others."""
    return [given] * (given in names) + [name for name in names if name.endswith(f".{given}")]


def _inside(holder: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if name.startswith(f"{holder}.")]


def _check_distinct(row: Row, names: Names) -> None:
    plain = [plain_name(name) for name in row.cells]
    if twice := [name for each in names.values() for name in each if plain.count(name) > 1]:
        raise row.error(f"two columns are called {twice[0]}. Rename one.")
