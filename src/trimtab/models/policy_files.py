"""A policy as a folder: a plain transformers model, with trimtab's heads and settings in files beside it."""

from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name

from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig

from trimtab.config.core import Generation, MemorySettings, Precision
from trimtab.config.registry import POLICIES
from trimtab.data.codec import Codec
from trimtab.errors import InputError
from trimtab.models.loading import load_model
from trimtab.models.policy import Policy
from trimtab.versions import from_json, to_json

SETTINGS, HEADS = "trimtab-policy.json", "heads.safetensors"


def base_policy(
    source: str | Path,
    template: str,
    generation: Generation,
    precision: Precision,
    memory_settings: MemorySettings = MemorySettings(),
    seed: int = 0,
    kind: type[Policy] = Policy,
) -> Policy:
    """The language model alone, with a new value head."""
    codec = Codec.load(source, template)
    return kind(load_model(AutoModelForCausalLM, source), codec, generation, precision).prepare(memory_settings, seed)


def load_policy(folder: Path, precision: Precision = "auto", generation: Generation | None = None) -> Policy:
    """A saved policy, sampling as it was tuned to. Any other model gets the default settings."""
    if not (folder / SETTINGS).exists():
        return base_policy(folder, "{prompt}", generation or Generation(), precision)
    saved = from_json((folder / SETTINGS).read_bytes(), folder / SETTINGS)
    generation = generation or Generation(**saved["generation"] | {"stop": tuple(saved["generation"]["stop"])})
    kind = next((resolve_name(path) for key, path in POLICIES.items() if saved.get(key)), Policy)
    policy = base_policy(folder, saved["prompt_template"], generation, precision, kind=kind)
    policy.add_heads(saved)
    try:
        _heads(policy).load_state_dict(load_file(folder / HEADS))
    except (OSError, RuntimeError) as error:
        raise InputError(f"{folder / HEADS} cannot be loaded: {error}. Copy the whole folder.") from error
    return policy


def save_policy(policy: Policy, folder: Path) -> None:
    generation = policy.generation
    # Plain `generate` then samples the distribution that was tuned, not its own default of the top 50.
    policy.lm.generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        temperature=generation.temperature,
        max_new_tokens=generation.max_new_tokens,
        bos_token_id=policy.codec.tokenizer.bos_token_id,
        eos_token_id=policy.end_tokens or None,
        pad_token_id=policy.codec.tokenizer.pad_token_id,
    )
    policy.lm.save_pretrained(folder)
    policy.codec.tokenizer.save_pretrained(folder)
    save_file(_heads(policy).state_dict(), folder / HEADS)
    settings = {"prompt_template": policy.codec.template, "generation": asdict(generation)}
    (folder / SETTINGS).write_bytes(to_json(settings | policy.extra_settings()))


def save_generation(folder: Path, generation: Generation) -> None:
    """Change how a saved policy samples."""
    saved = from_json((folder / SETTINGS).read_bytes(), folder / SETTINGS)
    (folder / SETTINGS).write_bytes(to_json(saved | {"generation": asdict(generation)}))
    plain = GenerationConfig.from_pretrained(
        folder, temperature=generation.temperature, max_new_tokens=generation.max_new_tokens
    )
    plain.save_pretrained(folder)


def _heads(policy: Policy) -> nn.Module:
    return nn.ModuleDict({name: module for name, module in policy.named_children() if name != "lm"})
