"""Count the rows that are kept, cut and dropped."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from trimtab.data.tables import Row
from trimtab.errors import InputError

log = logging.getLogger(__name__)


@dataclass
class Tally:
    name: str  # the config key
    rows: int = 0
    truncated: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    first_dropped: dict[str, str] = field(default_factory=dict)

    def keep(self, truncated: bool) -> None:
        self.rows += 1
        self.truncated += truncated

    def drop(self, row: Row, reason: str) -> None:
        self.dropped[reason] += 1
        self.first_dropped.setdefault(reason, row.where)

    def close(self, max_dropped_share: float) -> dict[str, Any]:
        reasons = "; ".join(
            f"{count} for {reason} (first at {self.first_dropped[reason]})" for reason, count in self.dropped.items()
        )
        total = self.rows + self.dropped.total()
        if not total:
            raise InputError(f"{self.name} has no rows. Check the file.")
        if not self.rows or self.dropped.total() > max_dropped_share * total:
            raise InputError(
                f"{self.name}: too many of its {total} rows were dropped: {reasons}. "
                "Mend them, or raise data.max_dropped_share."
            )
        if reasons:
            log.warning("%s: of %d rows, dropped %s.", self.name, total, reasons)
        if self.truncated:
            log.warning("%s: %d rows were cut to fit data.max_length.", self.name, self.truncated)
        return {"rows": self.rows, "dropped": dict(self.dropped), "truncated": self.truncated}
