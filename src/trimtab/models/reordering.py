"""Put weights into the layout of a CPU's bf16 kernels once, for all the steps of decoding.

Otherwise oneDNN reorders a matrix for every product. With few rows, that takes as long as the product itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trimtab.models.hardware import linear_layers

LEAST_VALUES = 2**18  # a smaller matrix stays in the cache, where reordering it is cheap

Product = Callable[[Tensor], Tensor]


def is_worth_reordering(weight: Tensor) -> bool:
    """Autocast would keep a bf16 copy of such a weight anyway, so a reordered one takes no more memory."""
    is_copied = weight.dtype == torch.float32 and weight.requires_grad
    return (
        weight.is_cpu and is_copied and weight.numel() >= LEAST_VALUES and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def reordered_linear(weight: Tensor, bias: Tensor | None) -> Product:
    """Return `F.linear` with this weight and bias, in bf16 and without gradients."""
    reordered = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16())
    bias = None if bias is None else bias.bfloat16()
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs.bfloat16(), reordered, bias, "none", [], "")


@contextmanager
def reordered_layers(model: nn.Module) -> Iterator[None]:
    """Within it, the linear layers use reordered copies of their weights, which must therefore not change."""
    # A subclass may do more in its `forward`.
    plain = [layer for layer in linear_layers(model).values() if type(layer) in (nn.Linear, Conv1D)]
    layers = [layer for layer in plain if is_worth_reordering(layer.weight)]
    try:
        for layer in layers:
            product = reordered_linear(layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)
            layer.forward = partial(_forward, layer, product)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _forward(layer: nn.Module, product: Product, inputs: Tensor) -> Tensor:
    """A model turns autocast off around a layer that must stay in fp32."""
    return product(inputs) if torch.is_autocast_enabled("cpu") else type(layer).forward(layer, inputs)
