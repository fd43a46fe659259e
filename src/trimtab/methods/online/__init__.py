"""The settings that all policy-gradient methods share."""

from dataclasses import dataclass

from trimtab.config.setting import setting
from trimtab.methods.base import SamplingMethod


@dataclass(frozen=True, kw_only=True)
class OnlineSettings(SamplingMethod):
    learning_rate: float = setting(1e-4, "The rate at the end of the warm-up.", gt=0)
    samples_per_prompt: int = setting(4, "Responses that share a prompt, which is computed once.", ge=1, le=1024)
    kl_coef: float = setting(0.1, "The price of one nat of KL from the base model.", ge=0)
    kl_target: float | None = setting(None, "Adapt `kl_coef` toward this KL, in nats a response.", gt=0)
    kl_horizon: int = setting(10_000, "Responses over which `kl_coef` may move by a fifth.", ge=1)
    epochs: int = setting(1, "Passes over each step's responses.", ge=1, le=10_000)
    minibatches: int = setting(1, "Optimiser updates in each pass.", ge=1, le=65_536)
    clip: float = setting(0.2, "How far from 1 a probability ratio may pay.", gt=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.minibatches > self.batch_size:
            raise ValueError("minibatches cannot exceed batch_size")
        if self.kl_target and not self.kl_coef:
            raise ValueError("kl_target scales kl_coef, so kl_coef must start above 0")
        if self.kl_target and self.kl_horizon < self.batch_size:
            raise ValueError("kl_horizon must be at least batch_size")

    def require_groups(self, user: str) -> None:
        if self.samples_per_prompt < 2:
            raise ValueError(f"{user} compares responses, so samples_per_prompt must be at least 2")
        if self.batch_size % self.samples_per_prompt:
            raise ValueError(f"batch_size must be a multiple of samples_per_prompt ({self.samples_per_prompt})")


@dataclass(frozen=True, kw_only=True)
class GroupSettings(OnlineSettings):
    learning_rate: float = setting(7e-5, "The rate at the end of the warm-up.", gt=0)
    kl_coef: float = setting(0.125, "The price of one nat of KL from the base model.", ge=0)
    skip_tied_groups: bool = setting(False, "Leave groups of equal rewards out of the update. Needs `kl_coef: 0`.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.skip_tied_groups and self.kl_coef:
            raise ValueError("skip_tied_groups needs kl_coef: 0, because a tied group still has a KL term")
        self.require_groups("this method")
