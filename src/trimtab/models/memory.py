"""Estimate the parts of a stage's memory from a model's config. docs/figures.md checks them against real peaks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from trimtab.config.core import MemorySettings
from trimtab.distributed.sharding import blocks_of, matrices_of
from trimtab.models.families import backbone_of, reward_class
from trimtab.models.half_precision import expert_weights, large_weights
from trimtab.models.hardware import linear_layers
from trimtab.models.loading import load_skeleton
from trimtab.models.pretrained import Pretrained
from trimtab.models.vocabulary import CHUNK_LOGITS

LIBRARIES = 0.9e9  # bytes that torch, transformers and MLflow take before any model is loaded
TRAINED_BYTES = 16  # for each trained parameter: the weight, its gradient and Adam's two moments
ACTIVATION_OVERHEAD = 1.5  # covers their gradients and the allocator's fragmentation
NF4_BYTES = 0.516  # for each weight, with its share of the scales
LOGIT_CHUNKS = 4  # alive at once
GATHERED_BLOCKS = 3  # under FSDP: the block that runs, the next one, and a gradient


class Hardware(NamedTuple):
    bf16: bool
    ranks: int = 1
    gpu: bool = False


@dataclass(frozen=True)
class Size:
    parameters: int
    matrices: int  # the parameters of the backbone's linear layers and experts
    in_half: int  # those that stay in half precision when frozen; none, for a checkpoint in fp32
    in_blocks: int  # those that FSDP shards
    features: int  # the sum of the inputs and outputs of those matrices
    active_features: int  # the same, for the matrices that one token passes through
    blocks: int
    width: int
    vocabulary: int
    key_width: int
    linear: int = 0  # the parameters of the backbone's linear layers alone, which QLoRA quantizes

    @classmethod
    def of(cls, source: str | Path, auto_class: Any = None) -> Self:
        model = load_skeleton(source, auto_class)
        config, backbone = model.config.get_text_config(), backbone_of(model)
        linear, experts = (
            [layer.weight for layer in linear_layers(backbone).values()],
            expert_weights(backbone).values(),
        )
        features, chosen = (
            sum(sum(weight.shape) for weight in linear),
            getattr(config, "num_experts_per_tok", None) or 1,
        )
        vocabulary, width = (model.get_output_embeddings() or model.get_input_embeddings()).weight.shape
        heads = getattr(config, "num_attention_heads", 1)
        head_width = getattr(config, "head_dim", None) or width // heads
        is_half = Pretrained.read(source).dtype.itemsize == 2
        return cls(
            parameters=model.num_parameters(),
            matrices=sum(weight.numel() for weight in (*linear, *experts)),
            in_half=sum(weight.numel() for weight in large_weights(model)) if is_half else 0,
            in_blocks=sum(weight.numel() for weight in matrices_of(model)),
            features=features + sum(len(stack) * sum(stack.shape[1:]) for stack in experts),
            active_features=features + sum(chosen * sum(stack.shape[1:]) for stack in experts),
            blocks=max(1, len(blocks_of(model))),
            width=width,
            vocabulary=vocabulary,
            key_width=head_width * (getattr(config, "num_key_value_heads", None) or heads),
            linear=sum(weight.numel() for weight in linear),
        )

    @classmethod
    def of_reward_model(cls, backbone: str | Path) -> Self:
        return cls.of(backbone, reward_class(backbone))


@dataclass(frozen=True)
class Memory:
    """Each method returns the size of one part of what a rank holds, in bytes."""

    size: Size
    hardware: Hardware
    settings: MemorySettings = MemorySettings()

    @property
    def shards(self) -> int:
        return self.hardware.ranks if self.settings.fsdp and not self.settings.quantize else 1

    @property
    def bytes_per_value(self) -> int:
        return 2 if self.hardware.bf16 else 4

    def frozen(self) -> float:
        """The weights of a model that is loaded frozen."""
        in_half = self.size.in_half or self.size.matrices * self.hardware.bf16
        # On a CPU the original matrices stay mapped, but the system can drop them at any time.
        saved = self.size.linear * ((2 if in_half else 4) - NF4_BYTES) if self.settings.quantize else 0
        return self._weights(in_half) - saved

    def trained(self) -> float:
        """The weights, with the gradients and the optimiser's state of those that are trained."""
        if rank := self.settings.lora_rank:
            return self.frozen() + TRAINED_BYTES * rank * self.size.features / self.shards
        autocast_cache = 2 * self.size.matrices * (self.hardware.bf16 and self.shards == 1)
        return TRAINED_BYTES * (self.size.parameters - self._on_other_ranks) + autocast_cache

    def gradients(self) -> float:
        """The part of `trained` that is free between updates. That of adapters is too small to count."""
        return 0 if self.settings.lora_rank else 4 * (self.size.parameters - self._on_other_ranks)

    def copy(self) -> float:
        """A frozen copy of the trained model. With LoRA it shares the weights, except for those that FSDP shards."""
        if not self.settings.lora_rank:
            return self._weights(self.size.matrices * self.hardware.bf16)
        is_half = self.size.in_half or self.hardware.bf16
        return (2 if is_half else 4) * self.size.in_blocks / self.shards if self.shards > 1 else 0

    def gathered(self, blocks: int) -> float:
        """The whole weights of so many blocks, under FSDP."""
        share = min(1, blocks / self.size.blocks) if self.shards > 1 else 0
        return share * self.bytes_per_value * self.size.in_blocks

    def on_host(self, ranks: int) -> float:
        """What so many ranks of one pod take of its host under FSDP, as they load or as rank 0 publishes."""
        loading = self.frozen() if self.settings.lora_rank else 4 * (self.size.parameters - self._on_other_ranks)
        publishing = (2 if self.settings.lora_rank else 4 + 2) * self.size.parameters
        return ranks * LIBRARIES + max(ranks * loading, publishing)

    def publishing(self) -> float:
        """Under FSDP, rank 0's shard, the weights that it gathers and their rounded copy. A GPU holds none of them."""
        if self.settings.quantize and not self.hardware.gpu:  # the adapters are merged into the original matrices
            return self._weights(self.size.in_half)
        if self.shards == 1 or self.hardware.gpu:
            return 0
        if self.settings.lora_rank:
            return self.frozen() + (2 if self.size.in_half else 4) * self.size.in_blocks
        return self._weights(in_half=0) + 4 * self.size.in_blocks + 2 * self.size.in_half

    def activations(self, tokens: int) -> float:
        """What a forward pass keeps for its backward pass."""
        size, kept = self.size, self.bytes_per_value * self.size.active_features
        if self.settings.gradient_checkpointing:
            kept = 2 * kept // size.blocks + 4 * size.blocks * size.width
        return ACTIVATION_OVERHEAD * tokens * kept + self.gathered(GATHERED_BLOCKS)

    def forward_pass(self, tokens: int) -> float:
        """The activations of a pass without gradients, which holds those of one block at a time."""
        return tokens * self.bytes_per_value * self.size.active_features / self.size.blocks

    def logits(self, tokens: int, trains_head: bool = False) -> float:
        """Chunks of logits, and copies of the output head: a centred one in bf16, and one for its gradient."""
        head = self.size.vocabulary * self.size.width * (2 * self.hardware.bf16 + self.bytes_per_value * trains_head)
        return head + 4 * LOGIT_CHUNKS * min(CHUNK_LOGITS, tokens * self.size.vocabulary)

    def cache(self, tokens: int) -> float:
        return tokens * 2 * self.size.blocks * self.size.key_width * self.bytes_per_value

    @property
    def _on_other_ranks(self) -> float:
        return self.size.in_blocks * (1 - 1 / self.shards)

    def _weights(self, in_half: int) -> float:
        return 4 * self.size.parameters - 2 * in_half - (2 if in_half else 4) * self._on_other_ranks
