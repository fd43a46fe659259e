"""The settings shared by the methods that learn from graded responses, with no reward model and no sampling."""

from dataclasses import dataclass
from typing import ClassVar

from trimtab.config.methods import Method
from trimtab.config.setting import Planned, planned, setting
from trimtab.config.sizing import PREFERENCES, Choices, Workload, epochs_for


@dataclass(frozen=True, kw_only=True)
class PreferenceSettings(Method):
    curves: ClassVar = {"loss": "Training loss", "margin": "Implicit reward of good responses over bad ones"}
    rates = PREFERENCES

    beta: float = setting(
        0.1, "The scale of the implicit reward. A higher one keeps the model closer to its start.", gt=0
    )
    epochs: Planned[float] = planned("Passes over the data.", gt=0, le=10_000)
    batch_size: Planned[int] = planned("Comparisons, or rows of feedback, a step.", ge=1, le=65_536)

    def choices(self, workload: Workload) -> Choices:
        choices = super().choices(workload)
        return choices | {"epochs": epochs_for(workload.rows, self.batch_size or choices["batch_size"].value)}
