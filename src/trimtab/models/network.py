"""The base class of policies and reward models: mixed precision, LoRA, gradient checkpointing and FSDP."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from trimtab.config.core import MemorySettings, Precision
from trimtab.data.codec import Codec
from trimtab.distributed import ranks, sharding
from trimtab.models.hardware import autocast, best_device, cast_frozen_to_bf16, uses_bf16


class Network(nn.Module):
    def __init__(self, codec: Codec, precision: Precision) -> None:
        super().__init__()
        self.codec, self.bf16 = codec, uses_bf16(precision, best_device())
        self.fixed: list[str] = []  # permanently frozen parameters; copies share them and checkpoints omit them
        self.adapted = self.sharded = False

    @property
    def transformer(self) -> PreTrainedModel:
        raise NotImplementedError

    @property
    def backbone(self) -> PreTrainedModel:
        return self.transformer.base_model

    @property
    def device(self) -> torch.device:
        return self.transformer.device

    def autocast(self) -> torch.autocast:
        # Autocast's weight cache would hold an unsharded copy of a sharded model.
        return autocast(self.device, self.bf16, cache=not self.sharded)

    def prepare(self, memory_settings: MemorySettings, seed: int) -> Self:
        """Apply the memory settings and move to the device. A model that will be sharded moves later, in `shard`."""
        if rank := memory_settings.lora_rank:
            from trimtab.models import adapters

            adapters.add(self.backbone, rank, memory_settings.lora_alpha or 2 * rank, seed)
            if head := self.transformer.get_output_embeddings():
                head.requires_grad_(False)
            self.adapted = True
            self._mark_frozen_as_fixed()
        if memory_settings.gradient_checkpointing:
            # gradient_checkpointing_enable() works only in training mode, which would also turn dropout on.
            for block in sharding.blocks_of(self.backbone):
                block.forward = partial(_checkpointed_forward, block.forward)
        self.sharded = memory_settings.fsdp and ranks.world_size > 1
        return self if self.sharded else self.to(best_device())

    def shard(self) -> None:
        """Apply FSDP. Call this after all copies are made, since a sharded model cannot be copied."""
        if self.sharded:
            sharding.shard(self.backbone, best_device())
            self.to(best_device())

    def frozen_copy(self) -> Self:
        shared = [self.codec, *map(self.get_parameter, self.fixed)]
        return deepcopy(self, {id(each): each for each in shared}).requires_grad_(False)

    def freeze(self) -> Self:
        """Freeze all parameters permanently. LoRA adapters are disabled, which leaves the base model."""
        if self.adapted:
            from trimtab.models import adapters

            adapters.switch_off(self.backbone)
        self.requires_grad_(False)._mark_frozen_as_fixed()
        return self

    def make_plain(self) -> None:
        """Unshard the weights and merge the LoRA adapters, for saving. Every rank must call this."""
        if self.sharded:
            sharding.unshard(self)
        if self.adapted:
            from trimtab.models import adapters

            adapters.merge(self.backbone, self.bf16)
        self.fixed, self.adapted, self.sharded = [], False, False

    def _mark_frozen_as_fixed(self) -> None:
        self.fixed = [name for name, parameter in self.named_parameters() if not parameter.requires_grad]
        if self.bf16:
            cast_frozen_to_bf16(self.backbone)


def _checkpointed_forward(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
