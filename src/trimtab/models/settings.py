from dataclasses import dataclass
from typing import Literal

from trimtab.setting import STRICT, setting

Precision = Literal["auto", "fp32", "bf16"]
Messages = list[dict[str, str]]
Content = str | Messages  # a prompt as the user wrote it


@dataclass(frozen=True, kw_only=True)
class Generation:
    __pydantic_config__ = STRICT

    max_new_tokens: int = setting(24, "The longest response, in tokens.", ge=1)
    temperature: float = setting(1.0, "Used for sampling and for every log-probability.", gt=0)
    stop: tuple[str, ...] = setting((), "A response ends with the first token that ends in one of these.")
    stop_after: int = setting(0, "Stop tokens among this many first tokens do not count.", ge=0)
    missing_stop_reward: float = setting(-1.0, "With `stop`, the reward of a response that has none.")
    batch_size: int = setting(64, "Responses sampled at once. It bounds memory, not results.", ge=1)
    static: bool = setting(False, "Decode in steps of one shape, as a CUDA graph. It has never run on a GPU.")

    def __post_init__(self) -> None:
        if self.stop and self.stop_after >= self.max_new_tokens:
            raise ValueError("stop_after must be below max_new_tokens, or no response can stop")


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The ways to train in less memory."""

    __pydantic_config__ = STRICT

    lora_rank: int | None = setting(None, "Train LoRA adapters of this rank, and publish them merged.", ge=1)
    lora_alpha: float | None = setting(None, "They are scaled by this over the rank. Default: twice the rank.", gt=0)
    gradient_checkpointing: bool = setting(False, "Recompute each block's activations in the backward pass.")
    fsdp: bool = setting(False, "With several processes, shard the model. It has never run on a GPU.")
