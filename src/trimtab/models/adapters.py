"""LoRA, through peft. This module is imported lazily, so that a merged model loads without peft."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from peft import LoraConfig, PeftConfig, PeftModel, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trimtab.data.adapter_folders import CONFIG, PREFIX, WEIGHTS, Base
from trimtab.distributed.sharding import full_tensor
from trimtab.errors import InputError
from trimtab.models.families import backbone_of
from trimtab.models.half_precision import HALF, expert_weights, round_into
from trimtab.models.hardware import linear_layers
from trimtab.models.token_rows import changed_tables

NAME = "default"  # peft's name for a model's only adapter
STATE_SPACE = ("falcon_h1", "falcon_mamba", "mamba", "mamba2")  # their kernels would bypass two of the adapters


def add(backbone: PreTrainedModel, rank: int, alpha: float, seed: int) -> None:
    """Add a LoRA adapter to every linear layer and every expert, and freeze all other parameters."""
    layers = {name: layer for name, layer in linear_layers(backbone).items() if "Router" not in type(layer).__name__}
    if backbone.config.model_type in STATE_SPACE:
        layers = {name: layer for name, layer in layers.items() if not name.endswith(("out_proj", "dt_proj"))}
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        target_modules=list(layers),
        target_parameters=list(expert_weights(backbone)) or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    with torch.random.fork_rng(devices=[]), _posing_as_fp32(backbone):
        torch.default_generator.manual_seed(seed)
        try:
            inject_adapter_in_model(config, backbone)
        except ValueError as error:
            raise InputError(f"peft cannot adapt this model, so remove lora_rank: {error}") from error


@torch.no_grad()
def resume(lm: PreTrainedModel, folder: Path) -> None:
    """Give a model's new adapters the values of one that `Adapter` saved for the same model."""
    saved, own = json.loads((folder / CONFIG).read_bytes()), backbone_of(lm).peft_config[NAME]
    if (saved["r"], saved["lora_alpha"]) != (own.r, own.lora_alpha):
        raise InputError(
            f"The champion's adapter has lora_rank {saved['r']} and lora_alpha {saved['lora_alpha']:g}, and this run "
            "goes on with it. Set those, or train on all rows again with --set start=model."
        )
    weights, tables = load_file(folder / WEIGHTS), changed_tables(lm)
    for name, weight in lm.named_parameters():
        layer = name.removesuffix(".weight")
        if _is_adapter_weight(name):
            weight.copy_(weights[_saved_name(name)])
        elif (rows := tables.get(weight)) and (tokens := saved.get("trainable_token_indices", {}).get(layer)):
            places = [rows.tokens.tolist().index(token) for token in tokens]
            rows.change[places] = weights[_saved_rows(layer)].to(rows.change) - weight[tokens].float()


def switch_off(backbone: nn.Module) -> None:
    for layer in backbone.modules():
        if isinstance(layer, LoraLayer):
            layer.enable_adapters(False)


def merge(backbone: nn.Module) -> None:
    """Add the adapters to their weights, and remove them."""
    _merge_layers(backbone)
    _unwrap(backbone)
    del backbone.peft_config


def merge_saved(model: PreTrainedModel, folder: Path) -> None:
    """Merge an adapter in peft's format into its base model."""
    name = folder.resolve()
    try:
        config = PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning:
            raise ValueError("it is a prompt, not a change to the weights")
        if (
            isinstance(rows := getattr(config, "trainable_token_indices", None), dict)
            and not model.get_output_embeddings()
        ):
            rows.pop("lm_head", None)  # a reward model's backbone has none
        trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
        wrapped = PeftModel(model, config)
        report = wrapped.load_adapter(str(folder), NAME, torch_device="cpu", strict_adapter_check="ignore")
        # It may have a head that this model has not, as when a language model becomes a reward model's backbone.
        own = tuple(f"{PREFIX}{child}." for child, _ in model.named_children())
        unused = [key for key in report.unexpected_keys if key.startswith(own)]
        if faults := [f"{key} is missing" for key in report.missing_keys] + [f"{key} is unused" for key in unused]:
            raise ValueError(faults[0])
        _merge_layers(model)
        with warnings.catch_warnings(action="ignore"):  # it would warn that those are merged already
            wrapped.merge_and_unload()  # puts in the modules that the adapter holds whole
    except torch.OutOfMemoryError:
        raise
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"The adapter {name} cannot be merged into a {type(model).__name__}: {reason}. Check its base model."
        ) from error
    for parameter in model.parameters():
        parameter.requires_grad_(trainable.get(parameter, True))


@dataclass(frozen=True)
class Adapter:
    """A language model's adapter, apart from the model. It is saved in peft's format."""

    config: dict[str, Any]
    weights: dict[str, Tensor]
    base: Base

    @classmethod
    def of(cls, lm: PreTrainedModel, base: Base) -> Self:
        """Gather the adapter on the CPU. Every rank must call this."""
        layers = {name: layer for name, layer in lm.named_modules() if isinstance(layer, LoraLayer)}
        # Whole names, since peft would widen a short one such as `up_proj` to the experts.
        modules = [name for name, layer in layers.items() if not hasattr(layer, "parameter_name")]
        own = backbone_of(lm).peft_config[NAME]
        config: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.name,
            "revision": base.revision,
            "r": own.r,
            "lora_alpha": own.lora_alpha,
            "fan_in_fan_out": own.fan_in_fan_out,
            "target_modules": modules,
            "inference_mode": True,
        } | ({"target_parameters": sorted(own.target_parameters)} if own.target_parameters else {})
        weights = {
            _saved_name(name): full_tensor(weight.detach()).cpu()
            for name, weight in lm.named_parameters()
            if _is_adapter_weight(name)
        }
        tables = changed_tables(lm)
        for name, table in lm.named_parameters():  # of tied tables, only the embedding is listed, as peft expects
            if rows := tables.get(table):
                layer = name.removesuffix(".weight")
                config.setdefault("trainable_token_indices", {})[layer] = rows.tokens.tolist()
                weights[_saved_rows(layer)] = rows.values(table).cpu()
        return cls(config, weights, base)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / CONFIG).write_text(json.dumps(self.config, indent=1))
        save_file(self.weights, folder / WEIGHTS, {"format": "pt"})
        self.base.save(folder)


def _is_adapter_weight(name: str) -> bool:
    return ".lora_" in name and ".lora_rows." not in name


def _saved_name(name: str) -> str:
    return PREFIX + name.replace(f".{NAME}.", ".")


def _saved_rows(layer: str) -> str:
    return f"{PREFIX}{layer}.token_adapter.trainable_tokens_delta"


@torch.no_grad()
def _merge_layers(model: nn.Module) -> None:
    """Merge in place, one layer at a time. Each sum is formed in fp32, and its weight keeps its precision."""
    rng = None
    for layer in model.modules():
        if not isinstance(layer, BaseTunerLayer):
            continue
        weight = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
        if weight.is_meta:  # only rank 0 holds a model that was sharded
            continue
        stored, rng = weight.data, rng or torch.Generator(weight.device).manual_seed(0)
        weight.data = stored.float() if stored.dtype in HALF else stored
        layer.merge()
        if stored.dtype in HALF:
            weight.data = round_into(stored, weight.data, rng)


def _unwrap(parent: nn.Module) -> None:
    for name, child in parent.named_children():
        if isinstance(child, BaseTunerLayer):
            setattr(parent, name, child.get_base_layer())
        else:
            _unwrap(child)


@contextmanager
def _posing_as_fp32(model: nn.Module) -> Iterator[None]:
    """Hide half-precision weights behind empty fp32 ones. peft rounds a new adapter to the precision of its layer."""
    stored = {weight: weight.data for weight in model.parameters() if weight.dtype in HALF}
    for weight, values in stored.items():
        weight.data = values.new_zeros((), dtype=torch.float32).expand_as(values)
    try:
        yield
    finally:
        for weight, values in stored.items():
            weight.data = values
