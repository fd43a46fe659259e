"""Load a model's tokenizer, and explain a folder that transformers cannot load."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import logging

from trimtab.errors import InputError


def load_config(source: str | Path) -> PreTrainedConfig:
    with explaining_load_errors(source):
        return AutoConfig.from_pretrained(source, trust_remote_code=False)


def load_tokenizer(source: str | Path) -> tuple[PreTrainedTokenizerBase, int]:
    """The tokenizer, and the most tokens that its model reads. Loads no weights."""
    config = load_config(source).get_text_config()
    with explaining_load_errors(source):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{source} has no tokenizer files. Save the tokenizer beside the model.")
    if len(tokenizer) > config.vocab_size and _is_spare(tokenizer, config.vocab_size):
        _drop_added_tokens(tokenizer, config.vocab_size)
    if len(tokenizer) > config.vocab_size:
        raise InputError(
            f"{source}: the tokenizer has {len(tokenizer)} tokens, but the model's vocabulary has only "
            f"{config.vocab_size}. Use the tokenizer that the model was trained with."
        )
    return tokenizer, getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length


def _is_spare(tokenizer: PreTrainedTokenizerBase, first: int) -> bool:
    """Return whether text can do without the ids from `first` on, as without Gemma 3 1B's token for images."""
    needed = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    added, template = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)
    return tokenizer.is_fast and all(
        id_ in added and added[id_].special and id_ not in needed and added[id_].content not in template
        for id_ in range(first, len(tokenizer))
    )


def _drop_added_tokens(tokenizer: PreTrainedTokenizerBase, first: int) -> None:
    """Make the tokenizer spell these tokens out like any other text, since the model has no embedding for them."""
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    state["added_tokens"] = [token for token in state["added_tokens"] if token["id"] < first]
    tokenizer._tokenizer = Tokenizer.from_str(json.dumps(state))


@contextmanager
def explaining_load_errors(source: str | Path) -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # its load report would call a new head a fault
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{source} cannot be loaded: {str(error).splitlines()[0]}") from error
    finally:
        logging.set_verbosity(verbosity)
