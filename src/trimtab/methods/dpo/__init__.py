"""DPO: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import Any, Literal

from trimtab.methods.base import Task
from trimtab.methods.preference import PreferenceSettings


@dataclass(frozen=True, kw_only=True)
class DPOSettings(PreferenceSettings):
    learns_from = "preferences"

    method: Literal["dpo"] = "dpo"

    def build(self, task: Task) -> Any:
        from trimtab.methods.dpo.learner import DPO

        return DPO(task, self)

    def row_accuracy(self, log_ratios: Any, rows: Any) -> Any:
        from trimtab.methods.dpo.learner import DPO
        from trimtab.methods.preference.learner import as_comparison

        return DPO.accuracy(log_ratios, rows.map(as_comparison))
