"""Save a model as the folder that it came from holds it: in the same precision, with the same processor."""

import shutil
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from trimtab.models.half_precision import HALF, round_into
from trimtab.models.pretrained import pretrained


def save_model(model: PreTrainedModel, folder: Path) -> None:
    dtype = pretrained(model).dtype
    model.save_pretrained(folder, state_dict=_weights_in(model, dtype))
    _set_dtype(model.config, dtype)  # transformers wrote that of the weights in memory
    model.config.save_pretrained(folder)
    save_processor(model, folder)
    follow_umask(folder)


def save_processor(model: PreTrainedModel, folder: Path) -> None:
    for name, content in pretrained(model).processor_files.items():
        (folder / name).write_bytes(content)


def follow_umask(folder: Path) -> None:
    """Give weights the mode of the files beside them. safetensors lets only their owner read them."""
    config = next(folder.glob("*config.json"))
    for path in folder.glob("*.safetensors"):
        shutil.copymode(config, path)


def _weights_in(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, Tensor]:
    weights = model.state_dict(keep_vars=True)
    always_fp32 = model._keep_in_fp32_modules_strict or ()
    converted: dict[Tensor, Tensor] = {}  # tied weights must stay one tensor
    for seed, (name, weight) in enumerate(weights.items()):
        if weight in converted:
            continue
        if not weight.is_floating_point() or any(part in name for part in always_fp32):
            converted[weight] = weight.detach()
        elif dtype in HALF and weight.dtype == torch.float32:
            rng = torch.Generator(weight.device).manual_seed(seed)
            converted[weight] = round_into(torch.empty_like(weight, dtype=dtype, device="cpu"), weight.detach(), rng)
        else:
            converted[weight] = weight.detach().to("cpu", dtype)
    return {name: converted[weight] for name, weight in weights.items()}


def _set_dtype(config: PreTrainedConfig, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        _set_dtype(part, dtype)
