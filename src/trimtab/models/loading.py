"""Load Hugging Face models strictly. On its own, transformers warns and goes on with random weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.activations import NewGELUActivation
from transformers.utils import logging

from trimtab.errors import InputError


def load_model(
    auto_class: Any, source: str | Path, new_heads: tuple[str, ...] = (), **overrides: Any
) -> PreTrainedModel:
    """fp32 weights on the CPU, with dropout off. Only modules in `new_heads` may be absent."""
    with _loading(source):
        model, report = auto_class.from_pretrained(
            source,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
            **overrides,
        )
    faults = [f"{name} is missing" for name in report["missing_keys"] if name.split(".")[0] not in new_heads]
    faults += [
        f"{name} has shape {list(stored)} where {list(wanted)} is needed"
        for name, stored, wanted in report["mismatched_keys"]
    ]
    if faults:
        more = f" and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise InputError(
            f"{source} does not hold a whole {type(model).__name__}: {'; '.join(sorted(faults)[:5])}{more}. "
            "Check that it is the right kind of model, and that its config.json belongs to its weights."
        )
    _fuse_activations(model)
    return model.eval()


def load_skeleton(source: str | Path) -> PreTrainedModel:
    """A language model's shapes, with no weights."""
    with _loading(source), torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source, trust_remote_code=False))


def load_tokenizer(source: str | Path) -> tuple[PreTrainedTokenizerBase, int]:
    """The tokenizer, and the most tokens that its model reads. Loads no weights."""
    with _loading(source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False).get_text_config()
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{source} has no tokenizer files. Save the tokenizer beside the model.")
    if len(tokenizer) > config.vocab_size:
        raise InputError(
            f"{source}: the tokenizer has {len(tokenizer)} tokens, but the model's vocabulary has only "
            f"{config.vocab_size}. Use the tokenizer that the model was trained with."
        )
    return tokenizer, getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length


@contextmanager
def _loading(source: str | Path) -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # its load report would call a new head a fault
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{source} cannot be loaded: {str(error).splitlines()[0]}") from error
    finally:
        logging.set_verbosity(verbosity)


def _fuse_activations(model: nn.Module) -> None:
    """GPT-2 spells its GELU out in eight operations. torch has the same function as one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(parent, name, nn.GELU(approximate="tanh"))
