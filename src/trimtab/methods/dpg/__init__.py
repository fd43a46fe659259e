"""Distributional policy gradients: the settings. The method itself is in learner.py."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from trimtab.config.methods import SamplingMethod
from trimtab.config.setting import setting
from trimtab.config.sizing import Workload

Divergence = Literal["forward_kl", "reverse_kl", "tv", "js"]


@dataclass(frozen=True, kw_only=True)
class DPGSettings(SamplingMethod):
    learner = "trimtab.methods.dpg.learner:DPG"
    curves: ClassVar = {"target_tv": "Total variation from the target", "effective_samples": "Effective sample size"}
    smallest_batch = fewest_steps = 64

    method: Literal["dpg"] = "dpg"
    divergence: Divergence | None = setting(
        None, "What is minimised. Default: `reverse_kl` online if all constraints are moments, else `js`."
    )
    baseline: bool = setting(True, "Subtract the last step's mean pseudo-reward.")
    beta: float = setting(0.5, "With a reward, the target is tilted by exp(reward / beta).", gt=0)
    dual_rate: float = setting(0.5, "Online, how fast the coefficients move to meet a moment. 0 fixes them.", ge=0)
    max_prompts: int | None = setting(None, "Tune on at most this many prompts. Default: all.", ge=1)
    calibration_samples: int = setting(
        1024, "Base samples for the coefficients: 64 or more from each of up to 16 prompts.", ge=1, le=10**6
    )
    samples_per_prompt: int = setting(16, "Responses that share a prompt in a step.", ge=1, le=1024)
    offline: bool = setting(False, "Sample from a frozen proposal instead of the model.")
    proposal_every: int = setting(4, "Offline, steps between comparing the model with the proposal.", ge=1)
    proposal_metric: Literal["kl", "tv", "js"] = setting("kl", "The divergence that compares them.")
    track_base: bool = setting(False, "Also log KL, TV and JS between the model and the base.")

    def divergence_for(self, moments: Sequence[float | None]) -> Divergence:
        """Reverse KL learns from every sample, so it is the least noisy. A pointwise constraint makes it infinite."""
        only_moments = moments and all(moment not in (None, 0, 1) for moment in moments)
        return self.divergence or ("reverse_kl" if only_moments and not self.offline else "js")

    def group_size(self, workload: Workload) -> int:
        return self.samples_per_prompt
