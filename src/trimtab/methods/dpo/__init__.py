"""DPO: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import Literal

from trimtab.methods.preference import PreferenceSettings


@dataclass(frozen=True, kw_only=True)
class DPOSettings(PreferenceSettings):
    learner = "trimtab.methods.dpo.learner:DPO"
    learns_from = "preferences"

    method: Literal["dpo"] = "dpo"
