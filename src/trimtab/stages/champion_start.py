"""Settle what a run with `start: champion` goes on from."""

import logging
from contextlib import suppress
from typing import Any

from trimtab.config.schema import Config
from trimtab.data.sources import START, Sources, Start
from trimtab.errors import InputError
from trimtab.gate.recipe import foundations, settings_digest, subject_digest
from trimtab.registry.client import Registry
from trimtab.registry.ledger import set_aside
from trimtab.registry.versions import ARTIFACT_URI, FOUNDATION, MADE_WITH, REWARD_FOUNDATION, Version, number_of
from trimtab.store.artifacts import Artifact
from trimtab.store.hashing import digest

log = logging.getLogger(__name__)


def pin_start(config: Config, sources: Sources, hashed: dict[str, Any]) -> str:
    """Return a digest of the start. `hashed` holds the user's settings, with digests for files and models."""
    if config.start == "model":
        return config.start
    if not (start := sources.start):
        registry = Registry(config.tracking_uri, config.name)
        champion = registry.champion()
        aside = set_aside(registry.versions(), champion, settings_digest(hashed))
        if champion and not _has_foundation(champion, config, hashed):
            log.warning("The champion has another model or chat template beneath it, so this run starts from `model`.")
            champion = None
        reward = _reward_model(champion, config, hashed) if champion and config.trains_reward else None
        weights = champion and sources.digest("model", champion.uri)
        own = digest([weights, number_of(champion), aside, reward and reward.digest])
        start = Start(own, config.name, config.store, number_of(champion), aside, reward.uri if reward else None)
        sources.pins[START] = start._asdict()
    return start.digest


def _has_foundation(champion: Version, config: Config, hashed: dict[str, Any]) -> bool:
    if FOUNDATION in champion.tags:
        return champion.tags[FOUNDATION] == foundations(config, hashed)[FOUNDATION]
    is_namesake = champion.tags.get("trimtab.base_model") == config.model
    return is_namesake or champion.tags.get(MADE_WITH + "model") == subject_digest(hashed["model"])


def _reward_model(champion: Version, config: Config, hashed: dict[str, Any]) -> Artifact | None:
    uri = champion.tags.get(ARTIFACT_URI + "train-reward")
    if uri and champion.tags.get(REWARD_FOUNDATION) == foundations(config, hashed)[REWARD_FOUNDATION]:
        with suppress(InputError):  # it may be in another store
            return Artifact.at("/".join([config.store, *uri.split("/")[-3:]]))
    return None
