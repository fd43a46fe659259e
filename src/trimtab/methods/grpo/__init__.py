"""GRPO: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import Any, Literal

from trimtab.methods.base import Task
from trimtab.methods.online import GroupSettings


@dataclass(frozen=True, kw_only=True)
class GRPOSettings(GroupSettings):
    method: Literal["grpo"] = "grpo"

    def build(self, task: Task) -> Any:
        from trimtab.methods.grpo.learner import GRPO

        return GRPO(task, self)
