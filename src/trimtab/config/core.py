"""The settings of the training core. They are plain dataclasses, so that the core runs without pydantic."""

from dataclasses import dataclass
from typing import Literal

from trimtab.config.registry import SAMPLERS
from trimtab.config.setting import STRICT, setting

Precision = Literal["auto", "fp32", "bf16"]


@dataclass(frozen=True, kw_only=True)
class Generation:
    __pydantic_config__ = STRICT

    max_new_tokens: int = setting(24, "The longest response, in tokens.", ge=1)
    temperature: float = setting(1.0, "Used for sampling and for every log-probability.", gt=0)
    stop: tuple[str, ...] = setting(
        (), "A response ends with the first of these that it holds. One character must end a token."
    )
    stop_after: int = setting(0, "Stop strings among this many first tokens do not count.", ge=0)
    missing_stop_reward: float = setting(-1.0, "With `stop`, the reward of a response that has none.")
    batch_size: int = setting(64, "Responses sampled at once. It bounds memory, not results.", ge=1)
    static: bool = setting(False, "Decode in steps of one shape, as a CUDA graph. It has never run on a GPU.")
    refill: bool = setting(False, "Give an ended response's row to a waiting prompt. Faster when lengths vary.")
    engine: str = setting("builtin", "The sampler: `builtin` or `vllm`. See [Sampling](sampling.md).")

    def __post_init__(self) -> None:
        if self.engine not in SAMPLERS:
            raise ValueError(f"engine must be one of {', '.join(SAMPLERS)}")
        if self.engine == "vllm" and self.temperature > 2:
            raise ValueError("vLLM takes no temperature above 2. Lower it, or set engine: builtin")
        if self.static and self.refill:
            raise ValueError("static fixes a batch's shape, which refill changes. Keep one")
        if "" in self.stop:
            raise ValueError("stop cannot hold an empty string")
        if self.stop and self.stop_after >= self.max_new_tokens:
            raise ValueError("stop_after must be below max_new_tokens, or no response can stop")


@dataclass(frozen=True, kw_only=True)
class MemorySettings:
    """The ways to train in less memory."""

    __pydantic_config__ = STRICT

    lora_rank: int | None = setting(None, "Train LoRA adapters of this rank.", ge=1, le=65_536)
    lora_alpha: float | None = setting(None, "They are scaled by this over the rank. Default: twice the rank.", gt=0)
    gradient_checkpointing: bool = setting(False, "Recompute each block's activations in the backward pass.")
    fsdp: bool = setting(False, "With several processes, shard the model. It has never run on a GPU.")


@dataclass(frozen=True, kw_only=True)
class Training(MemorySettings):
    """What the loop needs, for the reward model and for every method."""

    learning_rate: float = setting(5e-5, "The rate at the end of the warm-up.", gt=0)
    optimizer: Literal["adam", "adamw", "sgd"] = setting("adam", "PyTorch's, with its default moments.")
    schedule: Literal["constant", "linear", "cosine"] = setting("linear", "The last two fall to zero.")
    warmup_steps: int = setting(0, "Steps over which the rate rises to `learning_rate`.", ge=0)
    weight_decay: float = setting(0.0, "Decoupled with `adamw`, an L2 penalty otherwise.", ge=0)
    max_grad_norm: float | None = setting(1.0, "Longer gradients are scaled to this. `null` for none.", gt=0)
    micro_batch_tokens: int = setting(2048, "Tokens in one pass. It bounds memory, not results.", ge=1)
    checkpoint_every: int | None = setting(None, "Steps between checkpoints, besides the timed ones.", ge=1)


@dataclass(frozen=True, kw_only=True)
class SFTSettings(Training):
    epochs: float = setting(1.0, "Passes over the demonstrations.", gt=0, le=10_000)
    batch_size: int = setting(16, "Demonstrations a step.", ge=1, le=65_536)
    learning_rate: float = setting(2e-5, "The rate at the end of the warm-up.", gt=0)


@dataclass(frozen=True, kw_only=True)
class RewardSettings(Training):
    epochs: int = setting(1, "Passes over the comparisons.", ge=1, le=10_000)
    batch_size: int = setting(16, "Comparisons a step.", ge=1, le=65_536)
    learning_rate: float = setting(1e-4, "The rate at the end of the warm-up.", gt=0)
    warmup_steps: int = setting(10, "Steps over which the rate rises. A new head's first gradients are wild.", ge=0)


@dataclass(frozen=True, kw_only=True)
class MonitorSettings:
    checks: int = setting(4, "With a judge, how often tuning pauses to consult it. 0 for never.", ge=0, le=10_000)
    samples: int = setting(64, "Responses in each check.", ge=4, le=10**6)
    stop_early: bool = setting(False, "On an alarm, stop and keep the weights that the judge liked best.")
