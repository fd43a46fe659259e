"""Find a model family's classes in transformers, and refuse the families that cannot be tuned."""

from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from trimtab.data.tokenizer import load_config
from trimtab.errors import InputError

# transformers lists these as causal language models. `make bench-families` finds the ones that belong here.
REFUSED: dict[str, str] = {}


def lm_class(source: str | Path) -> Any:
    """Return the auto class that loads a language model. Some, like Mistral 3, exist only with a vision tower."""
    kind = type(load_config(source))
    with_vision = kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if with_vision else AutoModelForCausalLM


def reward_class(source: str | Path) -> Any:
    """Return the auto class that loads a reward model's backbone: a classifier, if the family has one."""
    has_classifier = type(load_config(source)) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    return AutoModelForSequenceClassification if has_classifier else lm_class(source)


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model without its head. Llama 4 names a `base_model` that it does not have, so it gives itself."""
    if model.base_model is not model:
        return model.base_model
    return next((child for child in model.children() if isinstance(child, PreTrainedModel)), model)


def check_policy(source: str | Path, name: str) -> None:
    """Refuse a model that cannot be a policy. This reads no weights."""
    config = load_config(source)
    if reason := _why_not_causal(config):
        raise InputError(
            f"model: {name} cannot be tuned, because its family, {config.model_type}, {reason}. "
            "Choose a causal language model."
        )


def check_reward_backbone(source: str | Path, name: str) -> None:
    """Refuse a model that cannot be trained as a reward model. This reads no weights."""
    config = load_config(source)
    if reward_class(source) is not AutoModelForSequenceClassification and (reason := _why_not_causal(config)):
        raise InputError(
            f"reward.backbone: {name} cannot be a reward model, because its family, {config.model_type}, has no "
            f"sequence classifier and {reason}. Choose a causal language model, or an encoder such as BERT."
        )


def _why_not_causal(config: PreTrainedConfig) -> str | None:
    kind, text = type(config), config.get_text_config()
    if config.is_encoder_decoder:
        return "has an encoder and a decoder"
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return "has no causal language model in transformers"
    is_encoder = kind in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return "lets a token see the tokens after it"
    return REFUSED.get(config.model_type)
