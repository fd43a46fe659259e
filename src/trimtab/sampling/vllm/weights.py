"""A policy's weights in the form that vLLM loads: that of a checkpoint, with any LoRA adapters merged in."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from trimtab.models.token_rows import changed_tables


def checkpoint_weights(lm: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor under its name in a checkpoint. Only one block at a time is copied, and `lm` is unchanged."""
    adapters, tables = _active_adapters(lm), changed_tables(lm)

    def merged(weight: Tensor) -> Tensor:
        if rows := tables.get(weight):
            return weight.detach().index_copy(0, rows.tokens, rows.values(weight).to(weight.dtype))
        deltas = (layer.get_delta_weight(name) for layer in adapters[weight] for name in layer.active_adapters)
        return sum(deltas, weight.detach())

    blocks: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in (*lm.named_parameters(), *_persistent_buffers(lm)):
        if ".lora_" not in name:
            block = re.sub(r"(\.\d+)\..*", r"\1", name)  # the name up to its layer's number
            blocks[block][name.replace(".base_layer", "")] = tensor
    for tensors in blocks.values():
        # transformers renames and fuses some tensors as it loads them, such as the experts of a mixture.
        yield from revert_weight_conversion(lm, {name: merged(each) for name, each in tensors.items()}).items()


def _active_adapters(lm: nn.Module) -> dict[Tensor, list[Any]]:
    """Return the adapters that add to each weight. Those of a reference model are switched off."""
    adapters: dict[Any, list[Any]] = defaultdict(list)
    for layer in lm.modules():
        if isinstance(layer, LoraLayer) and not layer.disable_adapters:
            weight = layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight
            adapters[weight].append(layer)
    return adapters


def _persistent_buffers(lm: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the buffers that a checkpoint holds. `state_dict` would too, but it makes FSDP shard the weights again."""
    for name, buffer in lm.named_buffers():
        owner, _, own_name = name.rpartition(".")
        if own_name not in lm.get_submodule(owner)._non_persistent_buffers_set:
            yield name, buffer
