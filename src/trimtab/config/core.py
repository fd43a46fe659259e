"""The settings of the training core. They are plain dataclasses, so that the core runs without pydantic."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from trimtab.config.registry import SAMPLERS
from trimtab.config.setting import STRICT, Planned, planned, setting
from trimtab.config.sizing import (
    REWARD_MODEL,
    SUPERVISED,
    Choice,
    Choices,
    Rates,
    Workload,
    batch_for,
    clamp,
    epochs_for,
    in_words,
)

Precision = Literal["auto", "fp32", "bf16"]

NEW_TOKENS = 512  # for a response, where no data says how long one is
FEWEST_CHECKS, MOST_CHECKS = 4, 32
ROWS_AT_ONCE, TOKENS_A_PASS = 64, 2048  # unless the user, or a lack of memory, asks for other numbers


@dataclass(frozen=True, kw_only=True)
class Generation:
    __pydantic_config__ = STRICT

    max_new_tokens: Planned[int] = planned("The longest response in tuning and evaluation, in tokens.", ge=1)
    temperature: float = setting(1.0, "Used for sampling and for every log-probability.", gt=0)
    stop: tuple[str, ...] = setting(
        (), "A response ends with the first of these that it holds. One character must end a token."
    )
    stop_after: int = setting(0, "Stop strings among this many first tokens do not count.", ge=0)
    missing_stop_reward: float = setting(-1.0, "With `stop`, the reward of a response that has none.")
    batch_size: int | None = planned("Responses sampled at once: 64, if they fit. It bounds only memory.", ge=1)
    static: bool | Literal["auto"] = setting("auto", "Decode in steps of one shape, as a CUDA graph. `auto`: on a GPU.")
    refill: bool = setting(True, "Give an ended response's row to a waiting prompt. `static` needs this.")
    engine: str = setting("builtin", "The sampler: `builtin` or `vllm`. See [Sampling](sampling.md).")

    def __post_init__(self) -> None:
        if self.engine not in SAMPLERS:
            raise ValueError(f"engine must be one of {', '.join(SAMPLERS)}")
        if self.engine == "vllm" and self.temperature > 2:
            raise ValueError("vLLM takes no temperature above 2. Lower it, or set engine: builtin")
        if "" in self.stop:
            raise ValueError("stop cannot hold an empty string")
        if self.stop and self.max_new_tokens and self.stop_after >= self.max_new_tokens:
            raise ValueError("stop_after must be below max_new_tokens, or no response can stop")

    @property
    def rows_at_once(self) -> int:
        return self.batch_size or ROWS_AT_ONCE


@dataclass(frozen=True, kw_only=True)
class MemorySettings:
    """The ways to train in less memory."""

    __pydantic_config__ = STRICT

    lora_rank: int | None = setting(None, "Train LoRA adapters of this rank.", ge=1, le=65_536)
    lora_alpha: float | None = setting(
        None, "They are scaled by this over the rank. Default: 32, with which one rate suits every rank.", gt=0
    )
    quantize: Literal["4bit"] | None = setting(None, "QLoRA: with `4bit`, the frozen matrices are held in NF4.")
    gradient_checkpointing: bool | None = planned("Recompute each block's activations in the backward pass.")
    fsdp: bool | None = planned("With several processes, shard the model. It has never run on a GPU.")


@dataclass(frozen=True, kw_only=True)
class Training(MemorySettings):
    """What the loop needs, for the reward model and for every method."""

    rates: ClassVar[Rates] = SUPERVISED

    learning_rate: Planned[float] = planned("The rate at the end of the warm-up.", gt=0)
    optimizer: Literal["adam", "adamw", "sgd"] = setting("adam", "PyTorch's, with its default moments.")
    schedule: Literal["constant", "linear", "cosine"] = setting("linear", "The last two fall to zero.")
    warmup_steps: int = setting(0, "Steps over which the rate rises to `learning_rate`.", ge=0)
    weight_decay: float = setting(0.0, "Decoupled with `adamw`, an L2 penalty otherwise.", ge=0)
    max_grad_norm: float | None = setting(1.0, "Longer gradients are scaled to this. `null` for none.", gt=0)
    micro_batch_tokens: int | None = planned("Tokens in one pass: 2,048, if they fit. It bounds only memory.", ge=1)
    checkpoint_every: int | None = setting(None, "Steps between checkpoints, besides the timed ones.", ge=1)

    @property
    def tokens_a_pass(self) -> int:
        return self.micro_batch_tokens or TOKENS_A_PASS

    def choices(self, workload: Workload) -> Choices:
        """Return a value for each planned setting but those of memory. It is used only where the user gave none."""
        how = "LoRA on" if self.lora_rank else "tuning all of"
        rate = self.rates.at(workload.parameters, bool(self.lora_rank))
        return {
            "learning_rate": Choice(rate, f"this method's rate for {how} {in_words(workload.parameters)} parameters")
        }


@dataclass(frozen=True, kw_only=True)
class SFTSettings(Training):
    epochs: Planned[float] = planned("Passes over the demonstrations.", gt=0, le=10_000)
    batch_size: Planned[int] = planned("Demonstrations a step.", ge=1, le=65_536)

    def choices(self, workload: Workload) -> Choices:
        batch = batch_for(workload.rows, 8, bool(self.lora_rank))
        epochs = epochs_for(workload.rows, self.batch_size or batch.value)
        return super().choices(workload) | {"batch_size": batch, "epochs": epochs}


@dataclass(frozen=True, kw_only=True)
class RewardSettings(Training):
    rates = REWARD_MODEL

    epochs: Planned[int] = planned("Passes over the comparisons.", ge=1, le=10_000)
    batch_size: Planned[int] = planned("Comparisons a step.", ge=1, le=65_536)
    warmup_steps: int = setting(10, "Steps over which the rate rises. A new head's first gradients are wild.", ge=0)

    def choices(self, workload: Workload) -> Choices:
        batch = batch_for(workload.rows, 8, bool(self.lora_rank))
        epochs, why = epochs_for(workload.rows, self.batch_size or batch.value)
        return super().choices(workload) | {"batch_size": batch, "epochs": Choice(int(epochs), why)}


@dataclass(frozen=True, kw_only=True)
class MonitorSettings:
    checks: int | None = setting(
        None,
        "How often training pauses to check the model. Default: 4, or once an epoch. 0 for never.",
        ge=0,
        le=10_000,
    )
    samples: int | None = setting(
        None, "Responses in each check. Default: 64 if they are scored, else 16.", ge=4, le=10**6
    )
    stop_early: bool = setting(False, "Stop at the first alarm. If no check was sound, keep the untuned weights.")

    @property
    def is_on(self) -> bool:
        return self.checks != 0

    def checks_for(self, epochs: float) -> int:
        return self.checks or clamp(math.ceil(epochs), FEWEST_CHECKS, MOST_CHECKS)

    def samples_for(self, are_scored: bool) -> int:
        return self.samples or (64 if are_scored else 16)
