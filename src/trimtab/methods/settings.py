"""Each method's settings. They are apart from the methods so that reading a config imports no torch."""

from dataclasses import dataclass
from typing import Literal

from trimtab.setting import setting
from trimtab.training.settings import Training

Divergence = Literal["forward_kl", "reverse_kl", "tv", "js"]


@dataclass(frozen=True, kw_only=True)
class RewardSettings(Training):
    epochs: int = setting(1, "Passes over the comparisons.", ge=1)
    batch_size: int = setting(16, "Comparisons a step.", ge=1)
    learning_rate: float = setting(1e-4, "The rate at the end of the warm-up.", gt=0)
    warmup_steps: int = setting(10, "Steps over which the rate rises. A new head's first gradients are wild.", ge=0)


@dataclass(frozen=True, kw_only=True)
class PolicySettings(Training):
    steps: int = setting(40, "Steps of tuning.", ge=1)
    batch_size: int = setting(32, "Responses a step.", ge=1)


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(PolicySettings):
    max_token_kl: float = setting(10.0, "A KL above this, in nats a token, ends the run.", gt=0)


@dataclass(frozen=True, kw_only=True)
class OnlineSettings(SamplingSettings):
    learning_rate: float = setting(1e-4, "The rate at the end of the warm-up.", gt=0)
    samples_per_prompt: int = setting(4, "Responses that share a prompt, which is computed once.", ge=1)
    kl_coef: float = setting(0.1, "The price of one nat of KL from the base model.", ge=0)
    kl_target: float | None = setting(None, "Adapt `kl_coef` toward this KL, in nats a response.", gt=0)
    kl_horizon: int = setting(10_000, "Responses over which `kl_coef` may move by a fifth.", ge=1)
    epochs: int = setting(1, "Passes over each step's responses.", ge=1)
    minibatches: int = setting(1, "Optimiser updates in each pass.", ge=1)
    clip: float = setting(0.2, "How far from 1 a probability ratio may pay.", gt=0)

    def __post_init__(self) -> None:
        if self.minibatches > self.batch_size:
            raise ValueError("minibatches cannot exceed batch_size")
        if self.kl_target and not self.kl_coef:
            raise ValueError("kl_target scales kl_coef, so kl_coef must start above 0")
        if self.kl_target and self.kl_horizon < self.batch_size:
            raise ValueError("kl_horizon must be at least batch_size")


@dataclass(frozen=True, kw_only=True)
class PPOSettings(OnlineSettings):
    method: Literal["ppo"] = "ppo"
    gamma: float = setting(1.0, "The discount. Below 1, the optimum moves.", gt=0, le=1)
    gae_lambda: float = setting(0.95, "GAE's trade of variance for bias.", ge=0, le=1)
    value_clip: float = setting(0.2, "How far a value may move from its rollout's and still pay.", gt=0)
    value_coef: float = setting(0.1, "The weight of the value loss.", ge=0)


@dataclass(frozen=True, kw_only=True)
class GroupSettings(OnlineSettings):
    learning_rate: float = setting(7e-5, "The rate at the end of the warm-up.", gt=0)
    kl_coef: float = setting(0.125, "The price of one nat of KL from the base model.", ge=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samples_per_prompt < 2:
            raise ValueError("this method compares responses, so samples_per_prompt must be at least 2")
        if self.batch_size % self.samples_per_prompt:
            raise ValueError(f"batch_size must be a multiple of samples_per_prompt ({self.samples_per_prompt})")


@dataclass(frozen=True, kw_only=True)
class RLOOSettings(GroupSettings):
    method: Literal["rloo"] = "rloo"


@dataclass(frozen=True, kw_only=True)
class GRPOSettings(GroupSettings):
    method: Literal["grpo"] = "grpo"


@dataclass(frozen=True, kw_only=True)
class ILQLSettings(PolicySettings):
    method: Literal["ilql"] = "ilql"
    steps: int = setting(120, "Steps of tuning.", ge=1)
    batch_size: int = setting(16, "Texts a step.", ge=1)
    learning_rate: float = setting(1e-4, "The language model's rate at the end of the warm-up.", gt=0)
    head_learning_rate: float = setting(1e-3, "The same for the Q and V heads.", gt=0)
    head_width: int = setting(256, "The hidden width of those heads.", ge=1)
    gamma: float = setting(0.99, "The discount.", gt=0, le=1)
    tau: float = setting(0.7, "The expectile of Q that V learns.", gt=0, lt=1)
    cql_coef: float = setting(0.1, "The weight of the conservative term.", ge=0)
    lm_coef: float = setting(1.0, "The weight of the language-model term.", ge=0)
    awac_beta: float = setting(0.0, "Weights that term by exp(this * advantage).", ge=0)
    alpha: float = setting(0.3, "How far the target heads move toward the Q heads.", gt=0, le=1)
    target_every: int = setting(5, "Steps between those moves.", ge=1)
    top_k: int = setting(20, "Sampling keeps this many tokens, after steering.", ge=1)
    betas: tuple[float, ...] = setting((0.0, 1.0, 2.0, 4.0), "Steering strengths to sweep.", min_length=1)
    beta: float | None = setting(None, "The strength to save. Default: the sweep's best.", ge=0)
    max_repetition: float = setting(0.1, "A beta that repeats more than this cannot be best.", ge=0, le=1)
    sweep_every: int = setting(60, "Steps between sweeps. The last step has one too.", ge=1)
    sweep_samples: int = setting(64, "Responses for each beta in those sweeps.", ge=1)


@dataclass(frozen=True, kw_only=True)
class DPGSettings(SamplingSettings):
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


@dataclass(frozen=True, kw_only=True)
class MonitorSettings:
    checks: int = setting(4, "With a judge, how often tuning pauses to consult it. 0 for never.", ge=0)
    samples: int = setting(64, "Responses in each check.", ge=4)
    stop_early: bool = setting(False, "On an alarm, stop and keep the weights that the judge liked best.")
