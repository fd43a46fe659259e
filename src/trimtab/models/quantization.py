"""QLoRA (Dettmers et al. 2023): hold the frozen matrices beneath LoRA's adapters in NF4, through bitsandbytes.

The adapters are merged into the original matrices, and not the rounded ones. So the published model has no rounding
error, and a run that quantizes it again adds none.

bitsandbytes' own layer is not used. On some CPUs it repacks its weights in eval mode, and its gradients are then wrong.
"""

from typing import Any, Self

import bitsandbytes as bnb
import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


class Quantized(nn.Module):
    """Stands in for a frozen linear layer. Its tensors are no part of the model's state, and copies share them."""

    def __init__(self, layer: nn.Linear | Conv1D, device: torch.device) -> None:
        super().__init__()
        vars(self)["original"] = layer  # it stays mapped to its file, and off the GPU
        matrix = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach().to(device, torch.float32)
        self.packed, self.state = bnb.functional.quantize_4bit(
            matrix.contiguous(), quant_type="nf4", compress_statistics=True
        )
        self.offsets = None if layer.bias is None else layer.bias.detach().to(device)

    def matrix(self) -> Tensor:
        return bnb.functional.dequantize_4bit(self.packed, self.state)

    def forward(self, inputs: Tensor) -> Tensor:
        in_bf16 = torch.is_autocast_enabled(inputs.device.type)
        outputs = _Product.apply(inputs.bfloat16() if in_bf16 else inputs, self)
        return outputs if self.offsets is None else outputs + self.offsets.to(outputs)

    def __deepcopy__(self, _: object) -> Self:
        return self


class _Product(torch.autograd.Function):
    """The backward pass unpacks the matrix again. Plain autograd would keep every unpacked one until then."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: Quantized) -> Tensor:
        context.layer = layer
        return inputs @ layer.matrix().to(inputs).T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.layer.matrix().to(gradient), None


def quantize(model: nn.Module, device: torch.device) -> None:
    for layer in [each for each in model.modules() if isinstance(each, LoraLinear)]:
        layer.base_layer = Quantized(layer.base_layer, device)


def restore(model: nn.Module) -> None:
    """Put the original layers back. They are on the CPU, so the rest of the model joins them there."""
    for layer in [each for each in model.modules() if isinstance(each, LoraLinear)]:
        layer.base_layer = vars(layer.base_layer)["original"]
    model.cpu()
