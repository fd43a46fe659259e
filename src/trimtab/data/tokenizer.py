"""Load a model's tokenizer, and explain a folder that transformers cannot load."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import logging

from trimtab.errors import InputError


def load_tokenizer(source: str | Path) -> tuple[PreTrainedTokenizerBase, int]:
    """The tokenizer, and the most tokens that its model reads. Loads no weights."""
    with explaining_load_errors(source):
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
def explaining_load_errors(source: str | Path) -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # its load report would call a new head a fault
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{source} cannot be loaded: {str(error).splitlines()[0]}") from error
    finally:
        logging.set_verbosity(verbosity)
