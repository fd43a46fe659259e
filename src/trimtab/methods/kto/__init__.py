"""KTO: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import Any, Literal

from trimtab.methods.base import Task
from trimtab.methods.preference import PreferenceSettings


@dataclass(frozen=True, kw_only=True)
class KTOSettings(PreferenceSettings):
    learns_from = "feedback"
    smallest_batch = 16  # its estimate of the KL comes from the batch

    method: Literal["kto"] = "kto"

    def build(self, task: Task) -> Any:
        from trimtab.methods.kto.learner import KTO

        return KTO(task, self)

    def row_accuracy(self, log_ratios: Any, rows: Any) -> Any:
        from trimtab.methods.kto.learner import KTO
        from trimtab.methods.preference.learner import as_comparison

        return KTO.accuracy(log_ratios, rows.map(as_comparison))
