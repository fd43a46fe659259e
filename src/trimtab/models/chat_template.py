"""Give a model a chat template, with the tokens that it needs and the template's arguments.

The result is an ordinary model folder. So every stage, and plain transformers after them, builds the same prompts.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from trimtab.data.adapter_folders import ADAPTERS
from trimtab.data.codec import Codec
from trimtab.data.content import PROBE, as_message
from trimtab.data.tokenizer import explaining_load_errors, load_tokenizer
from trimtab.errors import InputError
from trimtab.models.families import lm_class
from trimtab.models.loading import CPU, load_frozen
from trimtab.models.pretrained import NEW_TOKENS, PROCESSOR_FILES, save_model

_CONTROL_TOKEN = re.compile(r"<\|[^\s|<>{}]+\|>")
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.index.json", "generation_config.json", ADAPTERS, *PROCESSOR_FILES)


def with_chat_template(
    model: Path, template: str | Path | None, arguments: Mapping[str, Any], folder: Path, weights: bool
) -> None:
    """Write the model to `folder`. Without `weights`, only its config and tokenizer are written.

    `template` is Jinja text, the folder of a model to take it from, or None to keep the model's own.
    """
    tokenizer, config = load_tokenizer(model)[0], AutoConfig.from_pretrained(model)
    known = len(tokenizer)
    if template:
        _install(tokenizer, template)
    if not isinstance(tokenizer.chat_template, str):
        raise InputError("data.chat_template_args needs a model with one chat template. Set data.chat_template.")
    # As defaults inside the template, the arguments go wherever the model goes.
    defaults = (
        f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n" for name, value in arguments.items()
    )
    tokenizer.chat_template = "".join(defaults) + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    (folder / NEW_TOKENS).write_text(json.dumps(list(range(known, len(tokenizer)))))

    growth = max(0, len(tokenizer) - config.get_text_config().vocab_size)
    if growth and weights:
        save_model(_grown(model, len(tokenizer)), folder)
        return
    config.get_text_config().vocab_size += growth
    config.save_pretrained(folder)
    for file in (file for pattern in _WEIGHT_FILES for file in model.glob(pattern) if weights):
        (folder / file.name).symlink_to(file.resolve())


def _install(tokenizer: PreTrainedTokenizerBase, template: str | Path) -> None:
    """Set the template, add its special tokens, and make the one that ends an answer the end token."""
    donor = tokenizer
    if isinstance(template, Path):
        with explaining_load_errors(template):
            donor = AutoTokenizer.from_pretrained(template, trust_remote_code=False)
        if not isinstance(donor.chat_template, str):
            raise InputError(
                "data.chat_template names a model that has no single chat template. Name another, or a file."
            )
        template = donor.chat_template
    known = [token.content for token in donor.added_tokens_decoder.values() if token.special]
    tokenizer.chat_template = template
    tokenizer.response_template = None if donor is tokenizer else donor.response_template  # it reads that one's calls
    needed = [token for token in dict.fromkeys([*known, *_CONTROL_TOKEN.findall(template)]) if token in template]
    tokenizer.add_tokens(needed, special_tokens=True)

    probe = [*PROBE, as_message("Answer")]
    ending = Codec(tokenizer, 0).render(probe, False).rpartition("Answer")[2].strip()
    if end := next((token for token in needed if ending.startswith(token)), None):
        tokenizer.eos_token = end


def _grown(model: Path, size: int) -> PreTrainedModel:
    """Each new token starts as the mean of the others, which barely changes the model's predictions."""
    lm = load_frozen(lm_class(model), model, device=CPU)
    old = lm.get_input_embeddings().weight.shape[0]
    lm.resize_token_embeddings(size, mean_resizing=False)
    for weight in (*lm.get_input_embeddings().parameters(), *lm.get_output_embeddings().parameters()):
        weight.data[old:] = weight.data[:old].mean(0)
    return lm
