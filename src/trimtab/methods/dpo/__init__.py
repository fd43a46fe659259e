"""DPO: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import Literal

from trimtab.config.setting import Planned, planned, setting
from trimtab.config.sizing import Choice, Choices, Workload
from trimtab.methods.preference import PreferenceSettings


@dataclass(frozen=True, kw_only=True)
class DPOSettings(PreferenceSettings):
    learner = "trimtab.methods.dpo.learner:DPO"
    learns_from = "preferences"

    method: Literal["dpo"] = "dpo"
    loss: Literal["sigmoid", "sigmoid_norm", "apo_zero"] = setting(
        "sigmoid", "DPO's own; the same for each token of a response; or one that raises the best and lowers the rest."
    )
    beta: Planned[float] = planned(
        "The scale of the implicit reward. A higher one keeps the model closer to its start.", gt=0
    )
    sft_weight: float = setting(0.0, "The weight of an SFT loss on the best responses.", ge=0)

    def choices(self, workload: Workload) -> Choices:
        beta = Choice(0.1, "the DPO paper's")
        if self.loss == "sigmoid_norm":
            beta = Choice(5.0, "Tülu 3's, for a log-ratio that is divided by the length")
        return super().choices(workload) | {"beta": beta}
