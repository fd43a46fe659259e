"""PPO: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import Any, Literal

from trimtab.config.setting import setting
from trimtab.methods.base import Task
from trimtab.methods.online import OnlineSettings


@dataclass(frozen=True, kw_only=True)
class PPOSettings(OnlineSettings):
    method: Literal["ppo"] = "ppo"
    gamma: float = setting(1.0, "The discount. Below 1, the optimum moves.", gt=0, le=1)
    gae_lambda: float = setting(0.95, "GAE's trade of variance for bias.", ge=0, le=1)
    value_clip: float = setting(0.2, "How far a value may move from its rollout's and still pay.", gt=0)
    value_coef: float = setting(0.1, "The weight of the value loss.", ge=0)
    group_baseline: bool = setting(False, "Subtract from each reward the mean of the prompt's other responses.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_baseline:
            self.require_groups("group_baseline")

    def build(self, task: Task) -> Any:
        from trimtab.methods.ppo.learner import PPO

        return PPO(task, self)
