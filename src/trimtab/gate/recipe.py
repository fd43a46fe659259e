"""Digests of how a model is made, by which its version can be compared with a later run.

Each takes the user's settings, with digests in place of files and models.
"""

from collections.abc import Mapping
from typing import Any

from trimtab.config.schema import Config
from trimtab.registry.versions import FOUNDATION, REWARD_FOUNDATION, TRIAL
from trimtab.store.hashing import digest

_TUNING_SECTIONS = ("model", "sft", "label", "reward", "normalize", "generation", "policy")


def subject_digest(value: Any) -> str:
    return digest(value)[:16]


def settings_digest(hashed: Mapping[str, Any]) -> str:
    """Return a digest of how the model is tuned, whatever the data, the plan that follows from it, and the seed."""
    return subject_digest([hashed.get(section) for section in _TUNING_SECTIONS])


def lineage_tags(config: Config, hashed: Mapping[str, Any]) -> dict[str, str]:
    """Return the tags by which a later run tells whether it can go on from a version, and whether to blame its rows."""
    data = hashed["data"]
    original = [hashed["model"], data["chat_template"], data["chat_template_args"]]
    reward = [original, hashed["reward"]["model"], config.trains_referee, bool(config.data.feedback)]
    trial = [settings_digest(hashed), original, hashed["evaluate"], data["prompt_template"], data["as_chat"]]
    return {
        FOUNDATION: subject_digest(original),
        REWARD_FOUNDATION: subject_digest(reward),
        TRIAL: subject_digest(trial),
    }
