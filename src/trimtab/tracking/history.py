"""A stage's curves and sample tables. They are stored with its artifact, so MLflow can be told at any time."""

import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trimtab.tracking.events import Event, FreshSamples, Metrics
from trimtab.versions import from_json, to_json

HISTORY = ".history.json"
ROWS_A_STEP = 4  # of the samples drawn during training


@dataclass
class History:
    points: list[dict[str, Any]] = field(default_factory=list)  # each has `step`, `time` and `values`
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def __call__(self, event: Event) -> None:
        match event:
            case Metrics(step, values):
                self.points.append({"step": step, "time": time.time(), "values": values})
            case FreshSamples(0, rows, table):
                self.tables.setdefault(table, []).extend(rows)
            case FreshSamples(step, rows, table):
                spaced = rows[:: -(-len(rows) // ROWS_A_STEP)]  # neighbours share a prompt
                self.tables.setdefault(table, []).extend({"step": step, **row} for row in spaced)

    def curve(self, name: str) -> tuple[list[int], list[float]]:
        points = [point for point in self.points if name in point["values"]]
        return [point["step"] for point in points], [point["values"][name] for point in points]

    def save(self, folder: Path) -> None:
        (folder / HISTORY).write_bytes(to_json(asdict(self)))

    def restore(self, folder: Path) -> None:
        saved = from_json((folder / HISTORY).read_bytes(), folder / HISTORY)
        self.points, self.tables = saved["points"], saved["tables"]
