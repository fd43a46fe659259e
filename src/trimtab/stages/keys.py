"""A stage's key: a hash of all that changes its result, and of nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.config.locations import dump
from trimtab.config.schema import Config
from trimtab.data.sources import Sources
from trimtab.redaction import without_login
from trimtab.stages.catalog import Stage
from trimtab.stages.champion_start import pin_start
from trimtab.store.artifacts import Manifest
from trimtab.store.hashing import digest

# Settings that only bound memory or time, by section. They are in no key.
_TRAINING = {"micro_batch_tokens", "gradient_checkpointing", "checkpoint_every", "fsdp"}
MEMORY_ONLY = {"generation": {"batch_size", "static", "refill"}} | dict.fromkeys(("sft", "reward", "policy"), _TRAINING)


class Keys:
    """Creating one pins all that the config names: its files and models, its traces, and the champion to go on from."""

    def __init__(self, config: Config, sources: Sources) -> None:
        self.config, self.sources = config, sources
        self.hashed = dump(config, sources.digest, for_key=True, exclude={"platform": True, **MEMORY_ONLY})
        self.hashed["start"] = pin_start(config, sources, self.hashed)
        data = self.hashed["data"]
        for role, source in config.data.traced():
            name = role if source in config.data.sources_of(role) else "validation"
            is_own = source.traces == config.name  # that experiment is made by the first run
            data[name] = [data[name], sources.pin_traces(role, source, may_be_absent=is_own).digest]

    def manifest(self, stage: Stage, upstream: Mapping[str, Manifest]) -> Manifest:
        """Return the start of the manifest that the stage would write."""
        plain = self.unforced(stage, upstream)
        self.sources.pin_salt(stage.name, plain.key)
        if not (salt := self.sources.salt(stage.name)):
            return plain
        parts = {part: digest([key, salt])[:32] for part, key in plain.narrow_keys.items()}
        return Manifest(stage.name, digest([plain.key, salt])[:32], narrow_keys=parts)

    def unforced(self, stage: Stage, upstream: Mapping[str, Manifest]) -> Manifest:
        """Return that manifest as it would be if the stage had never been forced."""
        config, values = self.config, self.hashed
        values = _flattened(
            values
            | {
                "backbone": values["reward"]["model"] or values["model"],
                "rewards_in_texts": config.rewards_in_texts,
                "reward_training": {k: v for k, v in values["reward"].items() if k in vars(config.reward_training)},
                "tracking_uri": without_login(config.tracking_uri),
                "policy_data": config.policy_data,
                "trains_referee": config.trains_referee,
                "data": values["data"] | {"roles": config.data.roles},
            }
        )

        def key(paths: Sequence[str], inputs: Mapping[str, str]) -> str:
            read = {path: values[path] for path in paths}
            return digest([stage.name, stage.version, read, inputs])[:32]

        inputs = {name: made.narrow_keys.get(stage.part(config) or "", made.key) for name, made in upstream.items()}
        # Prompts come from the data alone. Comparisons may come from `label`.
        parts = {part: key(paths, {} if part == "prompts" else inputs) for part, paths in stage.parts(config).items()}
        return Manifest(stage.name, key(stage.reads(config), inputs), narrow_keys=parts)


def _flattened(values: dict[str, Any]) -> dict[str, Any]:
    """Return the sections by name, and their keys by dotted path."""
    sections = {name: section for name, section in values.items() if isinstance(section, dict)}
    return values | {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


class View:
    """The config as a stage sees it. A value outside the stage's key would make its cache lie."""

    def __init__(self, section: Any, paths: Sequence[str]) -> None:
        self._section, self._paths = section, paths

    def unrestricted(self) -> Any:
        """For values that an upstream stage's key covers."""
        return self._section

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._section, name)
        if name in self._paths:
            return value
        if below := [path.removeprefix(f"{name}.") for path in self._paths if path.startswith(f"{name}.")]:
            return View(value, below)
        if value is not None:
            raise AttributeError(f"{name} is not in this stage's key")
        return value
