"""GRPO: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import Literal

from trimtab.config.setting import setting
from trimtab.methods.online import GroupSettings


@dataclass(frozen=True, kw_only=True)
class GRPOSettings(GroupSettings):
    learner = "trimtab.methods.grpo.learner:GRPO"

    method: Literal["grpo"] = "grpo"
    loss: Literal["clip", "gspo", "cispo"] = setting(
        "clip", "PPO's clipped ratio for each token, one ratio for the response, or a capped weight for each token."
    )
    scale_rewards: Literal["group", "batch", "none"] = setting(
        "group", "Whose standard deviation divides the advantages."
    )

    def clips(self) -> tuple[float, float, str]:
        why = "published for this loss; it matters only with several updates a step"
        return *{"clip": (0.2, 0.2), "gspo": (3e-4, 4e-4), "cispo": (0.2, 4.0)}[self.loss], why
