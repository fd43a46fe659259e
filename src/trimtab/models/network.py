"""The base class of policies and reward models: mixed precision, LoRA, gradient checkpointing and FSDP."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from trimtab.config.core import MemorySettings, Precision
from trimtab.data.batching import Batch, Padded, Sizes
from trimtab.data.codec import Codec
from trimtab.distributed import sharding
from trimtab.errors import InputError
from trimtab.models import agreement, packing, token_rows
from trimtab.models.families import backbone_of
from trimtab.models.half_precision import cast_frozen_to_bf16, dither, expert_weights
from trimtab.models.hardware import at_least_fp32, autocast, best_device, linear_layers, uses_bf16
from trimtab.models.packing import Branch, Layout
from trimtab.models.pretrained import pretrained

LORA_ALPHA = 32


@dataclass
class FastPaths:
    """What the checks on the first batch chose; None until then. A network's copies share it, so they round alike."""

    layout: Layout | None = None
    linear_head: bool | None = None
    cache: bool | None = None
    lean: bool | None = None
    graph: bool = True  # every capture is checked


class Network(nn.Module):
    def __init__(self, codec: Codec, precision: Precision) -> None:
        super().__init__()
        self.codec, self.bf16 = codec, uses_bf16(precision, best_device())
        self.fixed: list[str] = []  # permanently frozen parameters; copies share them and checkpoints omit them
        self.adapted = self.sharded = self.dithered = self.quantized = False
        self.starts_adapted = False  # whether its adapters began as the champion's, and not as zero
        self.fast_paths = FastPaths()
        # cuDNN's attention makes a new plan for each length, and here almost every pass has another.
        torch.backends.cuda.enable_cudnn_sdp(False)

    @property
    def transformer(self) -> PreTrainedModel:
        raise NotImplementedError

    @property
    def backbone(self) -> PreTrainedModel:
        return backbone_of(self.transformer)

    @property
    def device(self) -> torch.device:
        return self.transformer.device

    @property
    def product_dtype(self) -> torch.dtype:
        """The type of the matrix products' inputs and results."""
        return torch.bfloat16 if self.bf16 else packing.activation_dtype(self.transformer)

    def autocast(self) -> torch.autocast:
        # Autocast's weight cache would hold an unsharded copy of a sharded model.
        return autocast(self.device, self.bf16, cache=not self.sharded)

    def final_states(self, branches: Sequence[Branch]) -> Tensor:
        """Return the last layer's states at each branch's wanted tokens, in at least fp32: [sum of wanted, width]."""
        self.fast_paths.layout = self.fast_paths.layout or self._checked_layout(branches)
        return self._states(branches, self.fast_paths.layout)

    @property
    def packs(self) -> bool:
        return packing.can_pack(self.backbone) and self.fast_paths.layout in (None, packing.packed_states)

    def sizes(self, batch: Batch) -> Sizes:
        """Return what each row takes from a micro-batch's budget of tokens."""
        return batch.packed_sizes() if self.packs else batch.padded_sizes()

    def sizes_of(self, lengths: list[int]) -> Sizes:
        """The same for single sequences, of which only the lengths are known."""
        return lengths if self.packs else [Padded(1, length) for length in lengths]

    @property
    def tolerance(self) -> float:
        """How far two ways to compute the same states may differ."""
        return agreement.BF16_TOLERANCE if self.bf16 else agreement.FP32_TOLERANCE

    def shared_fault(self, fault: str | None) -> str | None:
        """Return the fault that decides a check. All ranks run a network in step, so they check it together."""
        return agreement.on_any_rank(fault)

    def prepare(self, memory_settings: MemorySettings, seed: int, tokens: Collection[int] = ()) -> Self:
        """Apply the memory settings and move to the device. A model that will be sharded moves later, in `shard`.

        `tokens` are those of the data. LoRA also trains the rows of any that the model never learned.
        """
        self.sharded = sharding.is_wanted(memory_settings)
        if rank := memory_settings.lora_rank:
            from trimtab.models import adapters

            adapters.add(self.backbone, rank, memory_settings.lora_alpha or LORA_ALPHA, seed)
            if head := self.transformer.get_output_embeddings():
                head.requires_grad_(False)
            if unlearned := token_rows.never_learned(self.transformer, self.codec, tokens):
                token_rows.add(self.transformer, unlearned)
            if memory_settings.quantize:
                from trimtab.models import quantization

                quantization.quantize(self.backbone, best_device())
            self.adapted, self.quantized = True, bool(memory_settings.quantize)
            self._mark_frozen_as_fixed()
        if memory_settings.gradient_checkpointing:
            # gradient_checkpointing_enable() works only in training mode, which would also turn dropout on.
            for block in sharding.blocks_of(self.backbone):
                block.forward = partial(_checkpointed_forward, block.forward)
        return self if self.sharded else self.to(best_device())

    def resume_adapter(self, folder: Path) -> Self:
        from trimtab.models import adapters

        adapters.resume(self.transformer, folder)
        self.starts_adapted = True
        return self

    def shard(self) -> None:
        """Apply FSDP. Call this after all copies are made, since a sharded model cannot be copied."""
        if self.sharded:
            sharding.shard(self.backbone, best_device(), self.bf16, list(map(self.get_parameter, self.fixed)))
            self.to(best_device())

    def dither(self) -> None:
        """Let passes in bf16 see small updates to a bf16 checkpoint. Until the first one, no result changes."""
        if self.dithered or self.adapted or not self.bf16 or pretrained(self.transformer).dtype != torch.bfloat16:
            return
        self.dithered = True
        for matrix in self._trained_matrices():
            first_row = sharding.own_rows(len(matrix)).start if sharding.is_sharded(matrix) else 0
            dither(sharding.local_tensor(matrix.detach()), first_row)

    def frozen_copy(self) -> Self:
        shared = [self.codec, self.fast_paths, *map(self.get_parameter, self.fixed)]
        aliases = sharding.aliases(self.backbone) if self.sharded else {}
        return deepcopy(self, aliases | {id(each): each for each in shared}).requires_grad_(False)

    def freeze(self) -> Self:
        """Freeze all parameters permanently. New adapters are disabled, which leaves the starting model."""
        if self.adapted and not self.starts_adapted:
            from trimtab.models import adapters

            adapters.switch_off(self.backbone)
            token_rows.switch_off(self)
        self.requires_grad_(False)._mark_frozen_as_fixed()
        return self

    def make_plain(self) -> None:
        """Unshard the weights, merge the LoRA adapters and undo the dither, for saving. Every rank must call this."""
        if self.sharded:
            sharding.unshard(self)
        if self.quantized:
            from trimtab.models import quantization

            quantization.restore(self)
        if self.adapted:
            from trimtab.models import adapters

            adapters.merge(self.backbone)
            token_rows.merge(self.transformer)
        for matrix in self._trained_matrices() if self.dithered else ():
            matrix.data.copy_(matrix.data.bfloat16())  # the very weights that the last pass computed with
        self.fixed = []
        self.adapted = self.sharded = self.dithered = self.quantized = False

    def _trained_matrices(self) -> set[Tensor]:
        """Return the trained weights that autocast rounds."""
        layers, experts = linear_layers(self.backbone).values(), expert_weights(self.backbone).values()
        return {matrix for matrix in (*(layer.weight for layer in layers), *experts) if matrix.requires_grad}

    def _states(self, branches: Sequence[Branch], layout: Layout) -> Tensor:
        with self.autocast():
            return at_least_fp32(packing.final_states(self.backbone, branches, layout))

    @torch.no_grad()
    def _checked_layout(self, branches: Sequence[Branch]) -> Layout:
        """Return the fastest layout that reads this batch as plain transformers reads its sequences one by one."""
        by_length = sorted(range(len(branches)), key=lambda row: len(branches[row].ids))
        rows = sorted({by_length[0], by_length[len(branches) // 2], by_length[-1]})
        plain = self._states([branches[row] for row in rows], packing.plain_states)
        name = type(self.transformer).__name__
        if self.shared_fault(None if plain.isfinite().all() else "not finite"):
            raise InputError(f"{name} gives values that are not finite. Check its weights, or choose another model.")

        def chosen_rows(layout: Layout) -> Tensor:
            states = self._states(branches, layout).split([branch.wanted for branch in branches])
            return torch.cat([states[row] for row in rows])

        attempts = [(packing.packed_states, "Packing", "padded rows")] if self.packs else []
        for layout, title, fallback in [*attempts, (packing.unpacked_states, "Padding", "one sequence a pass")]:
            fault = self.shared_fault(agreement.disagreement(partial(chosen_rows, layout), plain, self.tolerance))
            if not fault:
                return layout
            agreement.warn_of_fallback(f"{title} for {name}", fault, fallback)
        return packing.plain_states

    def _mark_frozen_as_fixed(self) -> None:
        self.fixed = [name for name, parameter in self.named_parameters() if not parameter.requires_grad]
        if self.bf16 and not self.sharded:  # `shard` casts each rank's part
            cast_frozen_to_bf16(self.backbone)


def _checkpointed_forward(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
