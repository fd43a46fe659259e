"""The config's `model` as every stage sees it: with `data.chat_template` and its arguments, if there are any."""

from pathlib import Path

from trimtab.config.data import Data, is_template_text
from trimtab.config.schema import Config
from trimtab.data.sources import Sources
from trimtab.data.tokenizer import load_config, load_tokenizer
from trimtab.errors import InputError
from trimtab.models.chat_template import with_chat_template
from trimtab.models.pretrained import quantization_of
from trimtab.store.hashing import digest


def base_model(model: str, data: Data, sources: Sources, weights: bool = True) -> Path:
    """Return the model's folder. Without `weights`, it may hold only the config and the tokenizer."""
    plain = sources.model(model, weights)
    quantization_of(load_config(plain), model)  # refuses most kinds, before their weights are fetched
    if not (data.chat_template or data.chat_template_args):
        return plain
    folder = sources.scratch / f"templated-{digest([model, weights])[:16]}"
    if not folder.exists():
        given = data.chat_template
        template = sources.model(given, weights=False) if given and not is_template_text(given) else given
        with_chat_template(plain, template, data.chat_template_args, folder, weights)
    return folder


def backbone_model(config: Config, sources: Sources, weights: bool = True) -> Path:
    """Return the reward model's backbone. One that is not the policy's model keeps its own chat template."""
    if config.backbone == config.model:
        return base_model(config.model, config.data, sources, weights)
    return sources.model(config.backbone, weights)


def check_new_tokens(model: str, data: Data, sources: Sources, trains_embeddings: bool) -> None:
    if data.chat_template and not trains_embeddings:
        folders = sources.model(model, weights=False), base_model(model, data, sources, weights=False)
        before, after = (len(load_tokenizer(folder)[0]) for folder in folders)
        if after > before:
            raise InputError(
                "data.chat_template adds tokens that the model has never seen, and only full fine-tuning can teach "
                "them. Set data.demonstrations, without sft.lora_rank."
            )
