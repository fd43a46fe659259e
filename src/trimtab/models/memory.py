"""Estimate the peak memory of training from a model's config. docs/performance.md checks it against real peaks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from transformers import PreTrainedModel

from trimtab.config.core import MemorySettings
from trimtab.distributed.sharding import blocks_of
from trimtab.models.families import backbone_of, reward_class
from trimtab.models.hardware import linear_layers
from trimtab.models.loading import load_skeleton
from trimtab.models.vocabulary import CHUNK_LOGITS

LIBRARIES = 0.6e9  # bytes that torch and transformers take before any model is loaded
TRAINED_BYTES = 16  # for each trained parameter: the weight, its gradient and Adam's two moments
ACTIVATION_OVERHEAD = 1.5  # covers their gradients and the allocator's fragmentation
LOGIT_CHUNKS = 4  # alive at once in the backward pass


@dataclass(frozen=True)
class Size:
    parameters: int
    matrices: int  # the parameters of the backbone's linear layers
    linear_features: int  # the sum of in_features and out_features over those layers
    blocks: int
    width: int
    vocabulary: int
    key_width: int

    @classmethod
    def of(cls, source: str | Path) -> Self:
        return cls._of(load_skeleton(source))

    @classmethod
    def of_reward_model(cls, backbone: str | Path) -> Self:
        return cls._of(load_skeleton(backbone, reward_class(backbone)))

    @classmethod
    def _of(cls, lm: PreTrainedModel) -> Self:
        config = lm.config.get_text_config()
        weights = [layer.weight for layer in linear_layers(backbone_of(lm)).values()]
        vocabulary, width = (lm.get_output_embeddings() or lm.get_input_embeddings()).weight.shape
        heads = getattr(config, "num_attention_heads", 1)
        return cls(
            parameters=lm.num_parameters(),
            matrices=sum(weight.numel() for weight in weights),
            linear_features=sum(sum(weight.shape) for weight in weights),
            blocks=max(1, len(blocks_of(lm))),
            width=width,
            vocabulary=vocabulary,
            key_width=width * (getattr(config, "num_key_value_heads", None) or heads) // heads,
        )


@dataclass(frozen=True)
class Memory:
    """Each method returns the size of one part of the training memory, in bytes."""

    size: Size
    memory_settings: MemorySettings
    bf16: bool

    def frozen(self) -> float:
        return 4 * self.size.parameters - 2 * self.size.matrices * self.bf16

    def trained(self) -> float:
        if rank := self.memory_settings.lora_rank:
            return self.frozen() + TRAINED_BYTES * rank * self.size.linear_features
        return TRAINED_BYTES * self.size.parameters + 2 * self.size.matrices * self.bf16

    def copy(self) -> float:
        return 0 if self.memory_settings.lora_rank else self.frozen()

    def activations(self, tokens: int) -> float:
        size, kept = self.size, self._bytes_per_value * self.size.linear_features
        if self.memory_settings.gradient_checkpointing:
            kept = 2 * kept // size.blocks + 4 * size.blocks * size.width
        return ACTIVATION_OVERHEAD * tokens * kept

    def logits(self, tokens: int) -> float:
        head = 4 * self.size.vocabulary * self.size.width * (self.bf16 + (not self.memory_settings.lora_rank))
        return head + 4 * LOGIT_CHUNKS * min(CHUNK_LOGITS, tokens * self.size.vocabulary)

    def cache(self, tokens: int) -> float:
        return tokens * 2 * self.size.blocks * self.size.key_width * self._bytes_per_value

    @property
    def _bytes_per_value(self) -> int:
        return 2 if self.bf16 else 4
