"""LoRA, through peft. This module is imported lazily, so that a published model loads without peft."""

from typing import cast

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trimtab.errors import InputError
from trimtab.models.hardware import linear_layers


def add(backbone: nn.Module, rank: int, alpha: float, seed: int) -> None:
    """Add a LoRA adapter to every linear layer, and freeze all other parameters."""
    layers = linear_layers(backbone)
    transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(layers), fan_in_fan_out=transposed)  # type: ignore[arg-type]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            inject_adapter_in_model(config, backbone)
        except ValueError as error:
            raise InputError(f"peft cannot adapt this model, so remove lora_rank: {error}") from error


def switch_off(backbone: nn.Module) -> None:
    for layer in backbone.modules():
        if isinstance(layer, LoraLayer):
            layer.enable_adapters(False)


def merge(backbone: nn.Module, bf16: bool) -> None:
    rng = torch.Generator().manual_seed(0)
    for name, layer in list(backbone.named_modules()):
        if isinstance(layer, LoraLayer):
            merged = cast(nn.Linear, layer.get_base_layer()).float()
            layer.merge()
            if bf16:
                merged.weight.data = _stochastic_round_to_bf16(merged.weight.data, rng)
            backbone.set_submodule(name, merged)
    del backbone.peft_config


def _stochastic_round_to_bf16(weight: Tensor, rng: torch.Generator) -> Tensor:
    """Round up or down at random. Rounding to nearest would often return the base weight and erase the update."""
    noise = torch.randint(2**16, weight.shape, generator=rng, dtype=torch.int32).to(weight.device)
    return ((weight.view(torch.int32) + noise) & -(2**16)).view(torch.float32)
