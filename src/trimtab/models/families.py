"""Find a model family's classes in transformers, and refuse the families that cannot be tuned."""

from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from trimtab.data.tokenizer import load_config
from trimtab.errors import InputError

# These load with their vision tower, which stays as it is. transformers cannot load or save their text half alone.
WITH_VISION = ("llava", "mistral3", "mllama", "qwen2_5_vl", "qwen3_vl")
NO_SCORE = ("ctrl", "modernbert-decoder")  # their classifiers are more than a `score` layer on the last token
NOT_CAUSAL = "lets a token see the tokens after it"
# transformers lists these as causal language models. `make bench-families` finds those that belong here.
REFUSED = {
    **dict.fromkeys(["bert-generation", "cpmant", "xlnet"], NOT_CAUSAL),
    **dict.fromkeys(["gemma4_assistant", "gemma4_unified_assistant"], "only drafts tokens for another model"),
    **dict.fromkeys(["musicgen", "musicgen_melody"], "writes audio"),
    "emu3": "cannot be loaded again by transformers once its text half is saved",
    "prophetnet": "predicts from other states than its last layer's",
}


def lm_class(source: str | Path) -> Any:
    """Return the auto class that loads a language model."""
    return AutoModelForImageTextToText if load_config(source).model_type in WITH_VISION else AutoModelForCausalLM


def reward_class(source: str | Path) -> Any:
    """Return the auto class that loads a reward model's backbone: a classifier, if the family has one."""
    config = load_config(source)
    has_classifier = type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and config.model_type not in NO_SCORE
    if type(config) in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:  # such a classifier cannot be made from another model
        has_classifier &= "ForSequenceClassification" in str(config.architectures)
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
            f"reward.model: {name} cannot be a reward model, because its family, {config.model_type}, has no "
            f"classifier to start from and {reason}. Choose a causal language model, or an encoder such as BERT."
        )


def _why_not_causal(config: PreTrainedConfig) -> str | None:
    kind, text = type(config), config.get_text_config()
    if config.is_encoder_decoder:
        return "has an encoder and a decoder"
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type not in WITH_VISION:
        return "has no causal language model in transformers"
    is_encoder = kind in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return NOT_CAUSAL
    return REFUSED.get(config.model_type)
