"""Digests of how a model is made, by which its version can be compared with a later run.

Each takes the user's settings, with digests in place of files and models.
"""

from collections.abc import Mapping
from typing import Any

from trimtab.config.schema import Config
from trimtab.registry.versions import FOUNDATION, REWARD_FOUNDATION
from trimtab.store.hashing import digest

_TUNING_SECTIONS = ("model", "sft", "label", "reward", "normalize", "generation", "policy")


def subject_digest(value: Any) -> str:
    return digest(value)[:16]


def settings_digest(hashed: Mapping[str, Any]) -> str:
    """Return a digest of how the model is tuned, whatever the data, the plan that follows from it, and the seed."""
    return subject_digest([hashed.get(section) for section in _TUNING_SECTIONS])


def foundations(config: Config, hashed: Mapping[str, Any]) -> dict[str, str]:
    """Return the tags that must be the same for a later run to go on from a version, and from its reward model."""
    original = [hashed["model"], hashed["data"]["chat_template"], hashed["data"]["chat_template_args"]]
    reward = [original, hashed["reward"]["model"], config.trains_referee, bool(config.data.feedback)]
    return {FOUNDATION: subject_digest(original), REWARD_FOUNDATION: subject_digest(reward)}
