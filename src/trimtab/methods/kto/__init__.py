"""KTO: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import Literal

from trimtab.methods.preference import PreferenceSettings


@dataclass(frozen=True, kw_only=True)
class KTOSettings(PreferenceSettings):
    learner = "trimtab.methods.kto.learner:KTO"
    learns_from = "feedback"
    smallest_batch = 16  # its estimate of the KL comes from the batch

    method: Literal["kto"] = "kto"
