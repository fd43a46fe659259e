"""A stage's key: a hash of all that changes its result, and of nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.config.locations import dump
from trimtab.config.schema import Config
from trimtab.data.sources import Sources
from trimtab.redaction import without_login
from trimtab.stages.catalog import Stage
from trimtab.store.artifacts import Manifest, Store
from trimtab.store.hashing import digest

# Settings that only bound memory or time. Every key hashes these values, whatever the config says. They are the first
# release's defaults. A setting that came later is `_UNHASHED`, and left out.
_UNHASHED = object()
_TRAINING = {"micro_batch_tokens": 2048, "gradient_checkpointing": False, "checkpoint_every": None, "fsdp": False}
_MEMORY_ONLY: dict[str, Mapping[str, object]] = {
    "generation": {"batch_size": 64, "static": False, "refill": _UNHASHED},
    "sft": _TRAINING,
    "reward": _TRAINING,
    "policy": _TRAINING,
}

# The first release hashed these settings even at their defaults. Any other setting counts only once it is changed,
# so that adding one leaves every key as it was. Never add to this list.
_ALWAYS_HASHED = frozenset(
    """
    allow_pickle allow_seen_prompts alpha awac_beta baseline batch_size beta betas cache calibration_samples
    checkpoint_every checks classifier clean_spacing clip columns comparisons constraints contains cql_coef data
    divergence epochs evaluate features fsdp function gae_lambda gamma generation gradient_checkpointing
    head_learning_rate head_width judge kl_coef kl_horizon kl_target label learning_rate limits lm_coef lora_alpha
    lora_rank max max_dropped_share max_grad_norm max_kl max_length max_new_tokens max_prompts max_repetition
    max_token_kl mean method micro_batch_tokens min min_accuracy minibatches missing_stop_reward model moment monitor
    name normalize offline opening_words optimizer per_token policy precision preferences promote prompt_template
    prompts proposal_every proposal_metric review reward reward_model samples samples_per_prompt schedule scorer seed
    similarity static std steps stop stop_after stop_early store sweep_every sweep_samples target_every tau
    temperature texts threshold top_k track_base tracking_uri validation validation_share value_clip value_coef
    version warmup_steps weight_decay
    """.split()  # noqa: SIM905
)


class Keys:
    """Creating one pins every file and model that the config names to its content."""

    def __init__(self, config: Config, sources: Sources) -> None:
        self.config, self.sources = config, sources
        values = dump(config, sources.digest, for_key=True, exclude={"platform"})
        changed = dump(config, None, exclude_defaults=True)
        self.written = {name: _without_new_defaults(value, changed.get(name)) for name, value in values.items()}
        self.hashed = dict(self.written)
        for section, fixed in _MEMORY_ONLY.items():
            written = {name: value for name, value in self.written[section].items() if fixed.get(name) is not _UNHASHED}
            self.written[section] = written
            self.hashed[section] = written | {name: value for name, value in fixed.items() if value is not _UNHASHED}

    def manifest(self, stage: Stage, upstream: Mapping[str, Manifest]) -> Manifest:
        """Return the start of the manifest that the stage would write."""
        plain = self.unforced(stage, upstream)
        self.sources.pin_salt(stage.name, plain.key)
        if not (salt := self.sources.salt(stage.name)):
            return plain
        parts = {part: digest([key, salt])[:32] for part, key in plain.narrow_keys.items()}
        return Manifest(stage.name, digest([plain.key, salt])[:32], narrow_keys=parts)

    def unforced(self, stage: Stage, upstream: Mapping[str, Manifest]) -> Manifest:
        """Return that manifest as it would be if the stage had never been forced.

        The first release hashed the memory settings as written. Where it stored work under such a key, that key stays.
        """
        current, old = (self._manifest(stage, upstream, values) for values in (self.hashed, self.written))
        return old if old.key != current.key and self._has_work(old) and not self._has_work(current) else current

    def _manifest(self, stage: Stage, upstream: Mapping[str, Manifest], values: dict[str, Any]) -> Manifest:
        config = self.config
        values = _flattened(
            values
            | {
                "backbone": values["reward"]["model"] or values["model"],
                "rewards_in_texts": config.rewards_in_texts,
                "reward_training": {k: v for k, v in values["reward"].items() if k in vars(config.reward_training)},
                "tracking_uri": without_login(config.tracking_uri),
            }
            | ({"policy_data": config.policy_data} if config.policy_data else {})
        )

        def key(paths: Sequence[str], inputs: Mapping[str, str]) -> str:
            read = {path: values[path] for path in paths if path in values}
            return digest([stage.name, stage.version, read, inputs])[:32]

        inputs = {name: made.narrow_keys.get(stage.part(config) or "", made.key) for name, made in upstream.items()}
        # Prompts come from the data alone. Comparisons may come from `label`.
        parts = {part: key(paths, {} if part == "prompts" else inputs) for part, paths in stage.parts(config).items()}
        return Manifest(stage.name, key(stage.reads(config), inputs), narrow_keys=parts)

    def _has_work(self, manifest: Manifest) -> bool:
        store = Store(self.config.store)
        return any(
            store.storage.files(f"{store.root}/{name}/{manifest.key}") for name in (manifest.stage, "checkpoints")
        )


def _without_new_defaults(values: Any, changed: Any) -> Any:
    if isinstance(values, list) and changed:
        return list(map(_without_new_defaults, values, changed))
    if not isinstance(values, dict):
        return values
    changed = changed or {}
    kept = [name for name in values if name in _ALWAYS_HASHED or name in changed]
    return {name: _without_new_defaults(values[name], changed.get(name)) for name in kept}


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
        if below := [path.removeprefix(f"{name}.") for path in self._paths if path.startswith(f"{name}.")]:
            return View(value, below)
        if name not in self._paths and value is not None:
            raise AttributeError(f"{name} is not in this stage's key")
        return value
