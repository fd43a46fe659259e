"""Load Hugging Face models strictly. On its own, transformers warns and goes on with random weights."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.activations import NewGELUActivation

from trimtab.data.tokenizer import explaining_load_errors
from trimtab.errors import InputError


def load_model(
    auto_class: Any, source: str | Path, new_heads: tuple[str, ...] = (), **overrides: Any
) -> PreTrainedModel:
    """fp32 weights on the CPU, with dropout off. Only modules in `new_heads` may be absent, or of another shape."""
    with explaining_load_errors(source):
        model, report = auto_class.from_pretrained(
            source,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
            **overrides,
        )

    def is_needed(name: str) -> bool:
        return name.removeprefix(f"{model.base_model_prefix}.").split(".")[0] not in new_heads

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
    _fuse_activations(model)
    return model.eval()


def load_skeleton(source: str | Path, auto_class: Any = AutoModelForCausalLM) -> PreTrainedModel:
    """A model's shapes, with no weights."""
    with explaining_load_errors(source), torch.device("meta"):
        return auto_class.from_config(AutoConfig.from_pretrained(source, trust_remote_code=False))


def _fuse_activations(model: nn.Module) -> None:
    """GPT-2 spells its GELU out in eight operations. torch has the same function as one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(parent, name, nn.GELU(approximate="tanh"))
