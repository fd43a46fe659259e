"""What a model's folder holds beside its weights' values: their precision, and its processor. Saving keeps both."""

import json
import math
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from trimtab.data.tokenizer import explaining_load_errors, load_config
from trimtab.errors import InputError
from trimtab.models.half_precision import HALF, round_into

PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json")
NEW_TOKENS = "trimtab-new-tokens.json"  # the ids that a chat template has added to the tokenizer
DEQUANTIZED = ("fp8", "mxfp4")  # transformers turns these into plain weights as it loads them

LARGEST_FILE = "2GB"  # MLflow takes each file in one request, which a proxy may limit and a fault repeats whole
_DTYPES = {"F64": torch.float32, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class Pretrained:
    """What a tuned model takes over from the folder that it started from. That folder may be gone by then."""

    dtype: torch.dtype = torch.float32
    processor_files: dict[str, bytes] = field(default_factory=dict)
    new_tokens: tuple[int, ...] = ()

    @classmethod
    def read(cls, source: str | Path) -> Self:
        files = {path.name: path.read_bytes() for pattern in PROCESSOR_FILES for path in Path(source).glob(pattern)}
        listed = Path(source, NEW_TOKENS)
        return cls(_stored_dtype(source), files, tuple(json.loads(listed.read_bytes())) if listed.exists() else ())


def pretrained(model: PreTrainedModel) -> Pretrained:
    return vars(model).get("pretrained") or Pretrained(model.dtype)


def quantization_of(config: PreTrainedConfig, name: str | Path) -> dict[str, object] | None:
    """Return how the weights are quantized. Refuse a kind that cannot be turned into plain weights."""
    settings = getattr(config, "quantization_config", None)
    settings = settings or getattr(config.get_text_config(), "quantization_config", None)
    if settings and (method := settings.get("quant_method")) not in DEQUANTIZED:
        raise InputError(
            f"{name} is quantized{f' with {method}' if method else ''}, and trimtab needs plain weights. Use the model "
            "that it was made from, and quantize the result. To tune in less memory, set lora_rank."
        )
    return settings


def _stored_dtype(source: str | Path) -> torch.dtype:
    """Return the precision of most weights. A config can be wrong about it, so it counts only without the files."""
    counts: Counter[torch.dtype] = Counter()
    for path in Path(source).glob("model*.safetensors"):
        with explaining_load_errors(source), safe_open(path, "pt") as file:
            for tensor in map(file.get_slice, file.keys()):
                if dtype := _DTYPES.get(tensor.get_dtype()):
                    counts[dtype] += math.prod(tensor.get_shape())
    dtype = counts.most_common(1)[0][0] if counts else load_config(source).dtype
    return dtype if dtype in HALF else torch.float32


def save_model(model: PreTrainedModel, folder: Path) -> None:
    dtype = pretrained(model).dtype
    model.save_pretrained(folder, state_dict=_weights_in(model, dtype), max_shard_size=LARGEST_FILE)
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
