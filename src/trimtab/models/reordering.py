"""Put weights into the layout of a CPU's kernels once, for all the steps of decoding.

Otherwise a matrix is reordered for every product. With few rows, that takes as long as the product itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trimtab.models.hardware import linear_layers

LEAST_VALUES = 2**18  # a smaller matrix stays in the cache, where reordering it is cheap
MOST_FP32_PARAMETERS = 2**28  # so that the copies take 1 GB at most

Product = Callable[[Tensor], Tensor]


def is_worth_reordering(weight: Tensor, model: nn.Module, bf16: bool) -> bool:
    if not (weight.is_cpu and weight.dtype != torch.float64 and weight.numel() >= LEAST_VALUES):
        return False
    if not torch.backends.mkldnn.is_available():
        return False
    if bf16:  # autocast would keep a copy of a trained weight anyway, so a reordered one takes no more memory
        return weight.dtype == torch.float32 and weight.requires_grad and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return sum(each.numel() for each in model.parameters()) <= MOST_FP32_PARAMETERS


def reordered_linear(weight: Tensor, bias: Tensor | None, bf16: bool) -> Product:
    """Return `F.linear` with this weight and bias, without gradients."""
    dtype = torch.bfloat16 if bf16 else torch.float32
    reordered = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype))
    bias = None if bias is None else bias.to(dtype)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs.to(dtype), reordered, bias, "none", [], "")


@contextmanager
def reordered_layers(model: nn.Module, bf16: bool) -> Iterator[None]:
    """Within it, the linear layers use reordered copies of their weights, which must therefore not change."""
    # A subclass may do more in its `forward`.
    plain = [layer for layer in linear_layers(model).values() if type(layer) in (nn.Linear, Conv1D)]
    layers = [layer for layer in plain if is_worth_reordering(layer.weight, model, bf16)]
    try:
        for layer in layers:
            product = reordered_linear(layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias, bf16)
            vars(layer)["forward"] = partial(_under_autocast, layer, product) if bf16 else product
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _under_autocast(layer: nn.Module, product: Product, inputs: Tensor) -> Tensor:
    """A model turns autocast off around a layer that must stay in fp32."""
    return product(inputs) if torch.is_autocast_enabled("cpu") else type(layer).forward(layer, inputs)
