"""Load Hugging Face models strictly. On its own, transformers warns and goes on with random weights."""

import gc
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.quantizers import AutoQuantizationConfig

from trimtab.config.core import MemorySettings
from trimtab.data.adapter_folders import PREFIX, WEIGHTS, adapters_in
from trimtab.data.tokenizer import explaining_load_errors, load_config
from trimtab.distributed import sharding
from trimtab.errors import InputError
from trimtab.models.families import lm_class
from trimtab.models.half_precision import HALF, autocast_experts, keep_in_half, upcast_all_but
from trimtab.models.hardware import best_device
from trimtab.models.llama_blocks import streamline
from trimtab.models.pretrained import Pretrained, quantization_of

CPU = torch.device("cpu")
LARGE_BYTES = 10**8


def load_frozen(
    auto_class: Any,
    source: str | Path,
    new_heads: tuple[str, ...] = (),
    device: torch.device | None = None,
    **overrides: Any,
) -> PreTrainedModel:
    """Load weights that will not be trained: in the checkpoint's precision, and straight to their device."""
    model = _load(auto_class, source, new_heads, device or best_device(), as_stored=True, **overrides)
    if model.pretrained.dtype in HALF:
        keep_in_half(model)
    return model


def load_to_train(
    auto_class: Any, source: str | Path, settings: MemorySettings, new_heads: tuple[str, ...] = (), **overrides: Any
) -> PreTrainedModel:
    """Load a model that `Network.prepare` will get the same settings for. Only what is trained becomes fp32."""
    sharded = sharding.is_wanted(settings)
    # New heads are drawn from the CPU's seeded generator, and a GPU may have room only for quantized matrices.
    device = CPU if sharded or new_heads or settings.quantize else best_device()
    if settings.lora_rank:
        return load_frozen(auto_class, source, new_heads, device, **overrides)
    model = _load(auto_class, source, new_heads, device, as_stored=sharded, **overrides)
    upcast_all_but(model, sharding.matrices_of(model))  # each rank upcasts its own rows of those
    return model


def load_skeleton(source: str | Path, auto_class: Any = None) -> PreTrainedModel:
    """Return a model's shapes, with no weights. By default it is a language model."""
    config, auto_class = load_config(source), auto_class or lm_class(source)
    quantization_of(config, source)
    with explaining_load_errors(source), torch.device("meta"):
        return auto_class.from_config(config)


def merge_adapters(model: PreTrainedModel, source: str | Path) -> None:
    """Where `source` stands for an adapter, turn its base model into the adapted one."""
    for folder in adapters_in(Path(source)):
        from trimtab.models import adapters

        adapters.merge_saved(model, folder)


def _load(
    auto_class: Any,
    source: str | Path,
    new_heads: tuple[str, ...],
    device: torch.device,
    as_stored: bool,
    **overrides: Any,
) -> PreTrainedModel:
    if quantization := quantization_of(load_config(source), source):
        overrides["quantization_config"] = AutoQuantizationConfig.from_dict(quantization | {"dequantize": True})
    if sum(path.stat().st_size for path in Path(source).glob("*.*") if path.is_file()) > LARGE_BYTES:
        gc.collect()  # a model that is no longer used may still be held by a reference cycle
    stored = Pretrained.read(source)
    with explaining_load_errors(source):
        model, report = auto_class.from_pretrained(
            source,
            dtype=stored.dtype if as_stored else torch.float32,
            device_map=None if device == CPU else device,  # without a map, the weights stay memory-mapped
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
            **overrides,
        )
    _check_whole(model, report, source, (*new_heads, *_heads_in_adapters(source)))
    if quantization:
        model._weight_conversions = None  # some releases of transformers would quantize it again as it is saved
    model.pretrained = stored
    merge_adapters(model, source)
    _fuse_activations(model)
    autocast_experts(model)
    streamline(model.base_model)
    return model.eval()


def _check_whole(model: PreTrainedModel, report: dict[str, Any], source: str | Path, heads: tuple[str, ...]) -> None:
    def is_needed(name: str) -> bool:
        return name.removeprefix(f"{model.base_model_prefix}.").split(".")[0] not in heads

    faults = [f"{name} is missing" for name in report["missing_keys"] if is_needed(name)]
    faults += [
        f"{name} has shape {list(stored)} where {list(wanted)} is needed"
        for name, stored, wanted in report["mismatched_keys"]
        if is_needed(name)
    ]
    if faults:
        more = f" and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise InputError(
            f"{source} does not hold a whole {type(model).__name__}: {'; '.join(sorted(faults)[:5])}{more}. "
            "Check that it is the right kind of model, and that its config.json belongs to its weights."
        )


def _heads_in_adapters(source: str | Path) -> set[str]:
    """Return the top modules that adapters bring whole, such as a classifier's head on a language model."""
    names = []
    for folder in adapters_in(Path(source)):
        with explaining_load_errors(folder), safe_open(folder / WEIGHTS, "pt") as file:
            names += file.keys()
    return {
        name.removeprefix(PREFIX).split(".")[0] for name in names if not re.search(r"\.(lora_|token_adapter)", name)
    }


def _fuse_activations(model: nn.Module) -> None:
    """GPT-2 spells its GELU out in eight operations. torch has the same function as one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(parent, name, nn.GELU(approximate="tanh"))
