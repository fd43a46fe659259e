"""Keep frozen weights in half precision, and still compute what their fp32 copies would.

Only the matrices stay in half precision, since they are nearly all of a model. Autocast takes them as they are. Without
it, a layer upcasts a few rows at a time, which is far faster than bf16 products on a CPU that has to emulate those.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trimtab.models.families import backbone_of
from trimtab.models.hardware import at_least_fp32, linear_layers

HALF = (torch.bfloat16, torch.float16)
CPU_CHUNK, GPU_CHUNK = 2**20, 2**26  # the values that are upcast at once; on a CPU they then stay in its cache
BF16_SPACING = 2**16  # the fp32 values from one bf16 value to the next
DITHER_STRIDE = 40_501  # near that spacing over the golden ratio, which spreads neighbours evenly


def keep_in_half(model: PreTrainedModel) -> None:
    """Freeze the matrices of a model that was loaded in half precision, and upcast all else."""
    for layer in _large_layers(model):
        _let_upcast(layer)
    kept = large_weights(model)
    upcast_all_but(model, kept)
    for weight in kept:
        weight.requires_grad_(False)


def upcast_all_but(model: nn.Module, kept: set[nn.Parameter]) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype in HALF and tensor not in kept:
            tensor.data = tensor.data.float()


def large_weights(model: PreTrainedModel) -> set[nn.Parameter]:
    """Return the weights that a frozen model keeps in half precision."""
    return {layer.weight for layer in _large_layers(model)} | set(expert_weights(model).values())


def cast_frozen_to_bf16(model: nn.Module) -> None:
    """Store frozen matrices in bf16. Autocast would cast them in each pass anyway, so no result changes."""
    layers = [layer for layer in linear_layers(model).values() if not layer.weight.requires_grad]
    for layer in layers:
        _let_upcast(layer)
    for weight in (*(layer.weight for layer in layers), *expert_weights(model).values()):
        if weight.dtype not in HALF and not weight.requires_grad:
            weight.data = weight.data.bfloat16()


def expert_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the stacked matrices of a mixture of experts, by name. Each has one matrix for each expert."""
    return {
        f"{prefix}.{name}": weight
        for prefix, module in model.named_modules()
        if "Experts" in type(module).__name__
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    }


def autocast_experts(model: nn.Module) -> None:
    """Make experts compute in the precision of the pass. On their own, they ignore autocast."""
    for owner in {name.rpartition(".")[0] for name in expert_weights(model)}:
        experts: Any = model.get_submodule(owner)
        names = tuple(name for name, _ in experts.named_parameters(recurse=False))
        experts.__class__ = _autocasting(experts.__class__, names)


@torch.no_grad()
def round_into(rounded: Tensor, values: Tensor, rng: torch.Generator) -> Tensor:
    """Round fp32 values to the half precision of `rounded`, up or down at random and without bias.

    Rounding to nearest would often return the base model's weight, and so erase what was learned.
    """
    spacing = int(torch.finfo(rounded.dtype).eps / torch.finfo(torch.float32).eps)
    chunks = (row_chunks(torch.atleast_1d(each), values.device) for each in (rounded, values))
    for target, rows in zip(*chunks, strict=True):
        noise = torch.randint(spacing, rows.shape, generator=rng, dtype=torch.int32, device=rows.device)
        target.copy_(noise.add_(rows.view(torch.int32)).bitwise_and_(-spacing).view(torch.float32))
    return rounded


@torch.no_grad()
def dither(matrix: Tensor, first_row: int = 0) -> None:
    """Move each fp32 weight to another place among those that round to the same bf16 value.

    A weight from a bf16 checkpoint starts as far as it can be from the next bf16 value, so a pass in bf16 would see
    none of its small updates. Once the weights are spread evenly, an update moves a share of them that is in proportion
    to its size. The offsets follow from a weight's place, so a shard that starts at `first_row` gets the same ones.
    """
    start = first_row * matrix.shape[1:].numel()
    for rows in row_chunks(matrix, matrix.device):
        places = torch.arange(start, start + rows.numel(), device=matrix.device).view_as(rows)
        offsets = places * DITHER_STRIDE % (BF16_SPACING - 1) - (BF16_SPACING // 2 - 1)
        rows.view(torch.int32).add_(offsets.int() * (rows != 0))
        start += rows.numel()


class Centred(torch.autograd.Function):
    """`(matrix - row).bfloat16()`, without a second matrix in fp32."""

    @staticmethod
    def forward(context: Any, matrix: Tensor, row: Tensor) -> Tensor:
        centred = torch.empty_like(matrix, dtype=torch.bfloat16)
        for target, rows in zip(row_chunks(centred, matrix.device), row_chunks(matrix, matrix.device), strict=True):
            target.copy_(rows - row)
        return centred

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _large_layers(model: PreTrainedModel) -> list[Any]:
    tokens = model.get_input_embeddings().weight.shape[0]
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding) and each.num_embeddings == tokens]
    # Mamba multiplies by the weight of `dt_proj` without calling the layer, so nothing could upcast it.
    layers = [layer for name, layer in linear_layers(backbone_of(model)).items() if not name.endswith("dt_proj")]
    return tables + [layer for layer in (*layers, model.get_output_embeddings()) if type(layer) in _UPCASTING]


def _let_upcast(layer: nn.Module) -> None:
    if isinstance(layer, nn.Embedding):
        layer.register_forward_hook(_upcast_output)
    else:
        layer.__class__ = _UPCASTING.get(type(layer), type(layer))


def _upcast_output(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return at_least_fp32(output)


def row_chunks(matrix: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    values = CPU_CHUNK if device.type == "cpu" else GPU_CHUNK
    return matrix.split(max(1, values // matrix.shape[1:].numel()))


class _Product(torch.autograd.Function):
    """`inputs @ weight.T` in fp32. Plain autograd would keep every upcast row for the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return torch.cat([F.linear(inputs, rows.float()) for rows in row_chunks(weight, inputs.device)], dim=-1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, None]:
        chunks = row_chunks(context.saved_tensors[0], gradient.device)
        parts = gradient.split(len(chunks[0]), dim=-1)
        return sum(part @ rows.float() for part, rows in zip(parts, chunks, strict=True)), None


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = _Product.apply(inputs.float(), weight)
    return output if bias is None else output + bias


def _needs_upcast(weight: Tensor) -> bool:
    return weight.dtype in HALF and not weight.requires_grad and not torch.is_autocast_enabled(weight.device.type)


class _UpcastingLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias) if _needs_upcast(self.weight) else super().forward(input)


class _UpcastingConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight.T, self.bias) if _needs_upcast(self.weight) else super().forward(x)


# A subclass with a `forward` of its own, such as a router, is not among these, and so stays in fp32.
_UPCASTING: dict[type, type] = {
    nn.Linear: _UpcastingLinear,
    _UpcastingLinear: _UpcastingLinear,
    Conv1D: _UpcastingConv1D,
    _UpcastingConv1D: _UpcastingConv1D,
}


@cache
def _autocasting(kind: Any, weights: tuple[str, ...]) -> type:
    def forward(self: nn.Module, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        in_bf16 = torch.is_autocast_enabled(hidden_states.device.type)
        states = hidden_states.bfloat16() if in_bf16 else at_least_fp32(hidden_states)
        cast = object.__new__(kind)  # the same module, but for its weights
        vars(cast).update(vars(self), **{name: getattr(self, name).to(states.dtype) for name in weights})
        return cast.forward(states, *arguments, **keywords).to(hidden_states.dtype)

    return type(kind.__name__, (kind,), {"forward": forward})
