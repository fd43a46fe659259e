"""What each stage depends on. Its key hashes exactly that, and it can see nothing else. Imports no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from trimtab.config.locations import dump
from trimtab.config.schema import Config
from trimtab.redaction import without_login
from trimtab.store.artifacts import Manifest
from trimtab.store.hashing import digest
from trimtab.store.sources import Sources

_MODEL = ("model", "precision", "data.prompt_template")
_SAMPLING = (*_MODEL, "generation", "seed")
_SCORING = (*_SAMPLING, "reward.scorer")
_READING = tuple(
    f"data.{key}" for key in ("prompt_template", "columns", "max_length", "validation_share", "max_dropped_share")
)
_COMPARISONS = (*_READING, "backbone", "data.preferences", "data.validation")
_OPENINGS = ("data.texts", "data.clean_spacing", "data.opening_words")


def _prompts(config: Config) -> tuple[str, ...]:
    data = config.data
    source = ("data.preferences", "data.validation") if data.preferences else _OPENINGS
    return (*_READING, "model", "data.prompts", *(() if data.prompts else source))


def _judged(config: Config) -> tuple[str, ...]:
    return ("monitor", "evaluate.judge") if config.monitor.checks else ("monitor.checks",)


@dataclass(frozen=True)
class Stage:
    name: str
    prefix: str  # of its metrics in MLflow
    is_needed: Callable[[Config], object]
    reads: Callable[[Config], Sequence[str]]  # dotted paths into the config
    part: str | None = "prompts"  # the part of `tokenize` that it reads; None for all
    gpus: str = "one"  # "none", "one" or "all"
    version: int = 1  # raise it when the same inputs would give another result


STAGES = {
    stage.name: stage
    for stage in (
        Stage("label", "label", lambda c: c.label, lambda c: ("label", *_SAMPLING, *_prompts(c))),
        Stage(
            "tokenize", "data", lambda c: True, lambda c: ("data", "model", "backbone", "rewards_in_texts"), gpus="none"
        ),
        Stage(
            "train-reward",
            "reward",
            lambda c: c.trains_reward,
            lambda c: ("reward_training", "backbone", "precision", "seed", "data.prompt_template"),
            part="comparisons",
            gpus="all",
        ),
        Stage("normalize", "normalize", lambda c: c.has_reward, lambda c: ("normalize", *_SCORING)),
        Stage("cache-rewards", "cache", lambda c: c.offline, lambda c: ("cache", "reward.scorer", *_MODEL), part=None),
        Stage("tune-policy", "policy", lambda c: True, lambda c: ("policy", *_SCORING, *_judged(c)), gpus="all"),
        Stage("evaluate", "evaluate", lambda c: True, lambda c: ("evaluate", "policy", *_SCORING)),
        Stage(
            "promote",
            "promote",
            lambda c: c.promote,
            lambda c: ("promote", "name", "tracking_uri", "evaluate.judge", "policy", "data.max_length", *_SCORING),
        ),
    )
}


class Keys:
    """Making one pins every file and model that the config names to its content."""

    def __init__(self, config: Config, sources: Sources) -> None:
        self.config = config
        values = dump(config, sources.digest, exclude={"platform"})
        self.values: Any = values | {
            "backbone": values["reward"]["model"] or values["model"],
            "rewards_in_texts": config.rewards_in_texts,
            "reward_training": {name: values["reward"][name] for name in vars(config.reward_training)},
            "tracking_uri": without_login(config.tracking_uri),
        }

    def manifest(self, stage: Stage, upstream: Mapping[str, Manifest]) -> Manifest:
        """The start of the manifest that the stage would write."""
        keys = {name: made.narrow_keys.get(stage.part or "", made.key) for name, made in upstream.items()}
        narrow = {}
        if stage.name == "tokenize":
            narrow["comparisons"] = self._key(stage, _COMPARISONS, keys)
            narrow["prompts"] = self._key(stage, _prompts(self.config), {})
        key = self._key(stage, stage.reads(self.config), keys)
        return Manifest(stage.name, key, narrow_keys=narrow)

    def _key(self, stage: Stage, paths: Sequence[str], upstream: Mapping[str, str]) -> str:
        values = {path: reduce(lambda inner, key: inner[key], path.split("."), self.values) for path in paths}
        return digest([stage.name, stage.version, values, upstream])[:32]


class View:
    """The config as a stage sees it. A value outside the stage's key would make its cache lie."""

    def __init__(self, section: Any, paths: Sequence[str]) -> None:
        self._section, self._paths = section, paths

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._section, name)
        if below := [path.removeprefix(f"{name}.") for path in self._paths if path.startswith(f"{name}.")]:
            return View(value, below)
        if name not in self._paths and value is not None:
            raise AttributeError(f"{name} is not in this stage's key")
        return value
