"""Settle what a run with `start: champion` goes on from."""

import logging
from collections.abc import Mapping
from typing import Any

from trimtab.config.schema import Config
from trimtab.data.sources import START_PIN, Sources, Start
from trimtab.gate.recipe import lineage_tags
from trimtab.registry.client import Registry
from trimtab.registry.ledger import blamed_versions
from trimtab.registry.versions import ARTIFACT_URI, FOUNDATION, REWARD_FOUNDATION, Version, number_of
from trimtab.store.artifacts import ORIGIN, Artifact
from trimtab.store.hashing import digest

log = logging.getLogger(__name__)


def pin_start(config: Config, sources: Sources, hashed: dict[str, Any]) -> str:
    """Return a digest of the start. `hashed` holds the user's settings, with digests for files and models."""
    if config.start == "model":
        return config.start
    if not sources.start:
        sources.pins[START_PIN] = _start(config, sources, hashed["model"], lineage_tags(config, hashed))._asdict()
    return sources.pins[START_PIN]["digest"]


def _start(config: Config, sources: Sources, model_digest: str, tags: Mapping[str, str]) -> Start:
    registry = Registry(config.tracking_uri, config.name)
    champion = registry.champion()
    blamed = blamed_versions(registry.versions(), champion, tags)

    def has_same_foundation(version: Version) -> bool:
        if FOUNDATION in version.tags:
            return version.tags[FOUNDATION] == tags[FOUNDATION]
        original = registry.read(version, ORIGIN)["original"]
        return original["model"] == config.model or original["pin"]["digest"] == model_digest

    if champion and not has_same_foundation(champion):
        log.warning("The champion has another model or chat template beneath it, so this run starts from `model`.")
        champion = None
    reward = _reward_model(champion, config, tags) if champion and config.trains_reward else None
    weights, number = champion and sources.digest("model", champion.uri), number_of(champion)
    own = digest([weights, number, reward and reward.digest, blamed and [config.name, registry.created(), blamed]])
    return Start(own, config.name, config.store, number, blamed, reward.uri if reward else None)


def _reward_model(champion: Version, config: Config, tags: Mapping[str, str]) -> Artifact | None:
    """It is missing if the champion was made with another store."""
    uri = champion.tags.get(ARTIFACT_URI + "train-reward")
    is_alike = champion.tags.get(REWARD_FOUNDATION) == tags[REWARD_FOUNDATION]
    return Artifact.at("/".join([config.store, *uri.split("/")[-3:]])) if uri and is_alike else None
