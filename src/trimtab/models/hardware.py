"""Choose the device and the precision."""

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trimtab.config.core import Precision


def best_device() -> torch.device:
    """Return this process's own GPU, or the CPU. transformers takes a device without an index to mean GPU 0."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def uses_bf16(precision: Precision, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def autocast(device: torch.device, bf16: bool, cache: bool | None = None) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=cache)


def at_least_fp32(values: Tensor) -> Tensor:
    """Upcast half precision to fp32, which softmaxes and losses need. Leave fp64 as it is."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def linear_layers(model: nn.Module) -> dict[str, nn.Linear | Conv1D]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
