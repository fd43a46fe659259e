"""On-policy distillation: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from trimtab.config.methods import SamplingMethod
from trimtab.config.sizing import SUPERVISED


@dataclass(frozen=True, kw_only=True)
class DistillSettings(SamplingMethod):
    learner = "trimtab.methods.distill.learner:Distill"
    curves: ClassVar = {"loss": "KL to the teacher (nats a token)"}
    rates = SUPERVISED  # every token gets a whole distribution to learn, as dense a signal as a demonstration's
    smallest_batch = 16

    method: Literal["distill"] = "distill"
