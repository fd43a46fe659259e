"""The settings that all policy-gradient methods share."""

import math
from dataclasses import dataclass
from typing import Literal

from trimtab.config.methods import SamplingMethod
from trimtab.config.setting import Planned, planned, setting
from trimtab.config.sizing import Choice, Choices, Workload

KL_COEF = 0.1  # for a learned reward, which is normalised to a standard deviation of 1


@dataclass(frozen=True, kw_only=True)
class OnlineSettings(SamplingMethod):
    samples_per_prompt: Planned[int] = planned("Responses that share a prompt, which is computed once.", ge=1, le=1024)
    kl_coef: Planned[float] = planned("The price of one nat of KL from the base model.", ge=0)
    kl_target: float | None = setting(None, "Adapt `kl_coef` toward this KL, in nats a response.", gt=0)
    kl_horizon: int = setting(10_000, "Responses over which `kl_coef` may move by a fifth.", ge=1)
    epochs: int = setting(1, "Passes over each step's responses.", ge=1, le=10_000)
    minibatches: int = setting(1, "Optimiser updates in each pass.", ge=1, le=65_536)
    clip: Planned[float] = planned("How far below 1 a probability ratio may pay.", gt=0)
    clip_high: Planned[float] = planned("How far above 1 it may pay.", gt=0)
    cut_off: Literal["cap", "mask", "keep"] = setting(
        "cap", "What a chat answer earns if [the length limit cuts it](methods.md#answers-that-are-cut-off)."
    )
    importance: Literal["token", "response"] = setting(
        "token", "What is reweighted where an engine such as vLLM samples from other probabilities than the policy's."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size and self.minibatches > self.batch_size:
            raise ValueError("minibatches cannot exceed batch_size")
        if self.kl_target and self.kl_coef == 0:
            raise ValueError("kl_target scales kl_coef, so kl_coef must start above 0")
        if self.kl_target and self.batch_size and self.kl_horizon < self.batch_size:
            raise ValueError("kl_horizon must be at least batch_size")

    def choices(self, workload: Workload) -> Choices:
        if workload.reward_is_learned:
            kl_coef = Choice(KL_COEF, "a learned reward can be gamed, so straying from the base model has a price")
            why = "enough to compare the responses to a prompt"
        else:
            kl_coef = Choice(0.0, "the reward is a checker, so straying from the base model needs no price")
            why = "a checker's scores often tie, and a group teaches only if they differ"
        if self.kl_target:
            kl_coef = Choice(KL_COEF, "a starting value for kl_target to adapt")
        group = Choice(self.group_size(workload), why)
        low, high, why = self.clips()
        clips = {"clip": Choice(low, why), "clip_high": Choice(high, why)}
        if self.clip:
            clips["clip_high"] = Choice(self.clip, "it mirrors the `clip` that you set")
        return super().choices(workload) | {"samples_per_prompt": group, "kl_coef": kl_coef} | clips

    def clips(self) -> tuple[float, float, str]:
        return 0.2, 0.2, "PPO's; it matters only with several updates a step"

    def group_size(self, workload: Workload) -> int:
        wanted = 4 if workload.reward_is_learned else 8
        return self.samples_per_prompt or math.gcd(wanted, self.batch_size or wanted)

    def require_groups(self, user: str) -> None:
        if self.samples_per_prompt == 1:
            raise ValueError(
                f"{user} compares responses, so samples_per_prompt must be at least 2, and divide batch_size"
            )
        if self.batch_size and self.samples_per_prompt and self.batch_size % self.samples_per_prompt:
            raise ValueError(f"batch_size must be a multiple of samples_per_prompt ({self.samples_per_prompt})")


@dataclass(frozen=True, kw_only=True)
class GroupSettings(OnlineSettings):
    skip_tied_groups: Planned[bool] = planned("Leave groups of equal rewards out of the update. Needs `kl_coef: 0`.")
    refills: int = setting(
        1, "If most groups are left out, how often a step samples new prompts in their place.", ge=0, le=64
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.skip_tied_groups and self.kl_coef:
            raise ValueError("skip_tied_groups needs kl_coef: 0, because a tied group still has a KL term")
        self.require_groups("this method")

    def choices(self, workload: Workload) -> Choices:
        choices = super().choices(workload)
        if choices["kl_coef"].value if self.kl_coef is None else self.kl_coef:
            return choices | {"skip_tied_groups": Choice(False, "a group of equal rewards still has a KL term")}
        return choices | {"skip_tied_groups": Choice(True, "with no KL term, a group of equal rewards has no gradient")}
