"""A policy as a folder: a plain transformers model or a peft adapter, with trimtab's heads and settings beside it."""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn
from transformers import GenerationConfig

from trimtab.config.core import NEW_TOKENS, Generation, MemorySettings, Precision
from trimtab.config.registry import POLICIES
from trimtab.data.codec import Codec
from trimtab.errors import InputError
from trimtab.models.families import lm_class
from trimtab.models.loading import load_frozen, load_to_train
from trimtab.models.policy import Policy
from trimtab.models.pretrained import follow_umask, save_model, save_processor
from trimtab.versions import from_json, to_json

if TYPE_CHECKING:
    from trimtab.models.adapters import Adapter

SETTINGS = "trimtab-policy.json"
# The heads are safetensors under another name, since engines such as vLLM take every *.safetensors for the model's.
HEADS, EARLIER_HEADS = "trimtab.heads", "heads.safetensors"


def base_policy(
    source: str | Path,
    template: str,
    generation: Generation,
    precision: Precision,
    memory_settings: MemorySettings = MemorySettings(),
    seed: int = 0,
    kind: type[Policy] = Policy,
    as_chat: bool = False,
    tokens: Collection[int] = (),
) -> Policy:
    """Load the language model alone, with a new value head, ready to be tuned on data that holds these `tokens`."""
    codec, lm = Codec.load(source, template, as_chat), load_to_train(lm_class(source), source, memory_settings)
    return kind(lm, codec, generation, precision).prepare(memory_settings, seed, tokens)


def frozen_policy(
    source: str | Path,
    template: str,
    generation: Generation,
    precision: Precision,
    kind: type[Policy] = Policy,
    as_chat: bool = False,
) -> Policy:
    """Load the language model alone, only to be sampled and read."""
    codec = Codec.load(source, template, as_chat)
    return kind(load_frozen(lm_class(source), source), codec, generation, precision)


def load_policy(folder: Path, precision: Precision = "auto", generation: Generation | None = None) -> Policy:
    """Load a saved policy, by default to sample as it was tuned to. Any other model gets the default settings."""
    if not (folder / SETTINGS).exists():
        codec = Codec.load(folder, as_chat=True)
        generation = generation or Generation(max_new_tokens=min(NEW_TOKENS, codec.context // 2))
        return Policy(load_frozen(lm_class(folder), folder), codec, generation, precision)
    saved = _saved_settings(folder)
    # Whichever engine sampled in tuning, the model is served without it.
    own = saved["generation"] | {"stop": tuple(saved["generation"]["stop"]), "engine": Generation.engine}
    codec, generation = Codec.restore(folder, saved), generation or Generation(**own)
    kind = next((resolve_name(path) for key, path in POLICIES.items() if saved.get(key)), Policy)
    policy: Policy = kind(load_frozen(lm_class(folder), folder), codec, generation, precision)
    policy.add_heads(saved)
    if saved.get("has_heads", True):
        path = folder / (HEADS if "has_heads" in saved else EARLIER_HEADS)
        try:
            _heads(policy).load_state_dict(load_file(path))
        except (OSError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{path} cannot be loaded: {error}. Copy the whole folder.") from error
    return policy


def saved_codec(folder: Path) -> Codec:
    """Return a saved policy's tokenizer, with the prompt template that it was tuned with."""
    return Codec.restore(folder, _saved_settings(folder))


def save_policy(policy: Policy, folder: Path, adapter: "Adapter | None" = None) -> None:
    """Save the whole model or, if it is given, only its adapter."""
    generation, tokenizer = policy.generation, policy.codec.tokenizer
    # A chat model ends its own answers, and a server such as vLLM would cut them all at a saved max_new_tokens.
    limit = (
        {"max_length": policy.codec.context}
        if tokenizer.chat_template
        else {"max_new_tokens": generation.max_new_tokens}
    )
    # Plain `generate` then samples the distribution that was tuned, not its own default of the top 50.
    policy.lm.generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        temperature=generation.temperature,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=policy.end_tokens or None,
        pad_token_id=tokenizer.pad_token_id,
        **limit,
    )
    if adapter:
        adapter.save(folder)
        policy.lm.generation_config.save_pretrained(folder)
        save_processor(policy.lm, folder)
    else:
        save_model(policy.lm, folder)
    tokenizer.save_pretrained(folder)
    heads = _heads(policy).state_dict()
    (folder / EARLIER_HEADS).unlink(missing_ok=True)
    if has_heads := any(weight.any() for weight in heads.values()):  # a value head is zero until it is trained
        (folder / HEADS).write_bytes(save(heads))
    settings = policy.codec.settings() | {"generation": asdict(generation), "has_heads": has_heads}
    (folder / SETTINGS).write_bytes(to_json(settings | policy.extra_settings()))
    follow_umask(folder)


def save_generation(folder: Path, generation: Generation) -> None:
    """Change how a saved policy samples."""
    saved = _saved_settings(folder)
    (folder / SETTINGS).write_bytes(to_json(saved | {"generation": asdict(generation)}))
    plain = GenerationConfig.from_pretrained(folder, temperature=generation.temperature)
    plain.max_new_tokens = plain.max_new_tokens and generation.max_new_tokens
    plain.save_pretrained(folder)


def _heads(policy: Policy) -> nn.Module:
    return nn.ModuleDict({name: module for name, module in policy.named_children() if name != "lm"})


def _saved_settings(folder: Path) -> dict[str, Any]:
    return from_json((folder / SETTINGS).read_bytes(), folder / SETTINGS)
