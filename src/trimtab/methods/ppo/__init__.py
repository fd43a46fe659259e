"""PPO: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import Literal

from trimtab.config.setting import Planned, planned, setting
from trimtab.config.sizing import Choice, Choices, Workload
from trimtab.methods.online import OnlineSettings


@dataclass(frozen=True, kw_only=True)
class PPOSettings(OnlineSettings):
    learner = "trimtab.methods.ppo.learner:PPO"

    method: Literal["ppo"] = "ppo"
    gamma: float = setting(1.0, "The discount. Below 1, the optimum moves.", gt=0, le=1)
    gae_lambda: float = setting(
        1.0, "GAE's trade of variance for bias. Below 1, a new value head shortens responses.", ge=0, le=1
    )
    value_clip: float = setting(0.2, "How far a value may move from its rollout's and still pay.", gt=0)
    value_coef: float = setting(0.1, "The weight of the value loss.", ge=0)
    group_baseline: Planned[bool] = planned("Subtract the mean return of the prompt's other responses.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_baseline:
            self.require_groups("group_baseline")

    def choices(self, workload: Workload) -> Choices:
        choices, group = super().choices(workload), self.group_size(workload)
        if group > 1 and (self.batch_size or group) % group == 0:
            return choices | {"group_baseline": Choice(True, "it works from the first step, unlike the value head")}
        return choices | {"group_baseline": Choice(False, "the batch is not made of whole groups")}
