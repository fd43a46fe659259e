"""Distributional policy gradients: the settings. The method itself is in learner.py."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from trimtab.config.setting import setting
from trimtab.methods.base import SamplingMethod, Task

Divergence = Literal["forward_kl", "reverse_kl", "tv", "js"]


@dataclass(frozen=True, kw_only=True)
class DPGSettings(SamplingMethod):
    curves: ClassVar = {"target_tv": "Total variation from the target", "effective_samples": "Effective sample size"}

    method: Literal["dpg"] = "dpg"
    steps: int = setting(60, "Steps of tuning.", ge=1)
    batch_size: int = setting(64, "Responses a step.", ge=1)
    divergence: Divergence = setting("js", "What is minimised between target and model.")
    baseline: bool = setting(True, "Subtract the last step's mean pseudo-reward.")
    beta: float = setting(0.5, "With a reward, the target is tilted by exp(reward / beta).", gt=0)
    max_prompts: int = setting(16, "Tune on at most this many prompts, since each needs its own Z.", ge=1)
    calibration_samples: int = setting(1024, "Base samples for Z and the moments; at least 64 a prompt.", ge=1)
    samples_per_prompt: int = setting(16, "Responses that share a prompt in a step.", ge=1)
    offline: bool = setting(False, "Sample from a frozen proposal instead of the model.")
    proposal_every: int = setting(4, "Offline, steps between comparing the model with the proposal.", ge=1)
    proposal_metric: Literal["kl", "tv", "js"] = setting("kl", "The divergence that compares them.")
    track_base: bool = setting(False, "Also log KL, TV and JS between the model and the base.")

    def extra_bytes(self, memory: Any) -> float:
        return memory.copy() * (2 if self.offline else 1)  # the reference, and the proposal

    def build(self, task: Task) -> Any:
        from trimtab.methods.dpg.learner import DPG

        return DPG(task, self)
