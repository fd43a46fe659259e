"""RLOO: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import Any, Literal

from trimtab.methods.base import Task
from trimtab.methods.online import GroupSettings


@dataclass(frozen=True, kw_only=True)
class RLOOSettings(GroupSettings):
    method: Literal["rloo"] = "rloo"

    def build(self, task: Task) -> Any:
        from trimtab.methods.rloo.learner import RLOO

        return RLOO(task, self)
