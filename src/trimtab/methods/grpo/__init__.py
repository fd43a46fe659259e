"""GRPO: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import Literal

from trimtab.methods.online import GroupSettings


@dataclass(frozen=True, kw_only=True)
class GRPOSettings(GroupSettings):
    learner = "trimtab.methods.grpo.learner:GRPO"

    method: Literal["grpo"] = "grpo"
