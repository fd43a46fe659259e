"""Every key of the config. Settings that the training core takes are declared there, and extended here."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trimtab.config.core import Generation, MonitorSettings, Precision, RewardSettings, SFTSettings
from trimtab.config.data import Data
from trimtab.config.environment import EnvironmentSettings
from trimtab.config.gate import Evaluate, Promote
from trimtab.config.locations import Kind, ModelSource, StoreLocation, TrackingLocation, dump
from trimtab.config.methods import Method
from trimtab.config.platform import Platform
from trimtab.config.registry import METHODS
from trimtab.config.scorers import ScorerSpec, Spec
from trimtab.config.section import Section, one_of
from trimtab.config.setting import setting


class Label(Section):
    scorer: ScorerSpec = Field(description="Picks the best of each comparison's samples.")
    comparisons: int = Field(512, ge=1, le=10**7, description="How many to make.")
    samples: int = Field(4, ge=2, le=1024, description="Responses in each.")


@dataclass(frozen=True, kw_only=True)
class Reward(RewardSettings):
    scorer: ScorerSpec | None = setting(None, "The reward itself, in place of a trained model.")
    model: ModelSource | None = setting(None, "The backbone. Default: `model`.")
    min_accuracy: float | None = setting(None, "Below this validation accuracy, the run ends.", ge=0, le=1)


class Normalize(Section):
    enabled: bool = Field(True, description="`normalize: false` sets this, and uses the reward as it is.")
    samples: int = Field(256, ge=2, le=10**6, description="Base samples to fit on.")
    mean: float = Field(0.0, description="Their mean reward afterwards.")
    std: float = Field(1.0, gt=0, description="Their standard deviation afterwards.")


class Cache(Section):
    per_token: bool = Field(True, description="Otherwise the last token earns the whole text's reward.")


DEFAULT_METHOD = next(iter(METHODS))


def _default_policy() -> Any:
    return resolve_name(METHODS[DEFAULT_METHOD])()


def _method(value: Any) -> object:
    return value.get("method", DEFAULT_METHOD) if isinstance(value, dict) else getattr(value, "method", None)


if TYPE_CHECKING:
    PolicyConfig = Method
else:
    PolicyConfig = one_of(METHODS, _method, f"method must be one of {', '.join(METHODS)}")


class Retention(Section):
    champions: int = Field(3, ge=0, description="Earlier champions to keep for `rollback`, beside the current one.")
    days: float = Field(7, ge=0, description="Runs, and versions that did not become champion, are kept this long.")


class Config(Section):
    version: Literal[1] = Field(1, description="The version of this format.")
    name: str = Field(pattern=r"^\w[\w .-]*$", max_length=200, description="The MLflow experiment and model.")
    model: ModelSource = Field(
        description="A hub id with an optional `@revision`, a folder, or an `s3://` or `models:/` URI."
    )
    start: Literal["model", "champion"] = Field(
        "model", description="With `champion`, a run [goes on from the champion](flywheel.md), on the new rows."
    )
    seed: int = Field(0, ge=0, lt=2**63, description="All randomness follows from it.")
    precision: Precision = Field("auto", description="`auto` is bf16 where the hardware has it.")
    allow_pickle: bool = Field(False, description="Accept models whose weights are not safetensors.")
    store: StoreLocation = Field("trimtab-store", validate_default=True, description="A folder or `s3://` URI.")
    tracking_uri: TrackingLocation = Field(
        default_factory=lambda: default_tracking_uri(),
        validate_default=True,
        description="Default: `MLFLOW_TRACKING_URI`, else `sqlite:///mlflow.db`.",
    )
    data: Data = Data()
    environment: EnvironmentSettings | None = None
    sft: SFTSettings = SFTSettings()
    label: Label | None = None
    reward: Reward = Reward()
    normalize: Annotated[
        Normalize,
        BeforeValidator(
            lambda v: {"enabled": v} if isinstance(v, bool) else v, json_schema_input_type=Normalize | bool
        ),
    ] = Normalize()
    cache: Cache = Cache()
    generation: Generation = Generation()
    policy: PolicyConfig = Field(default_factory=_default_policy)
    monitor: MonitorSettings = MonitorSettings()
    evaluate: Evaluate = Evaluate()
    promote: Promote | None = None
    retention: Retention | None = None
    platform: Platform | None = None

    @property
    def trains_reward(self) -> bool:
        """Whether a reward model is trained, for tuning or only as the gate's referee."""
        return self.trains_referee or (self._learns_reward and not self.reward.scorer)

    @property
    def trains_referee(self) -> bool:
        """Whether the gate needs a reward model of its own, since nothing else can score a response."""
        return bool(self.policy_data and self.promote and not (self.evaluate.judge or self.reward.scorer))

    @property
    def has_reward(self) -> bool:
        return bool(self.reward.scorer) or self._learns_reward or self.rewarded_by_environment

    @property
    def rewarded_by_environment(self) -> bool:
        """Whether the environment's own reward is all that there is to learn from."""
        has_other = self.reward.scorer or self._learns_reward or self.policy.has_own_aim
        samples = self.policy.learns_from == "prompts"
        return bool(self.environment and self.environment.may_reward and samples and not has_other)

    @property
    def _learns_reward(self) -> bool:
        return bool((self.data.preferences or self.label) and not self.policy_data)

    @property
    def policy_data(self) -> str | None:
        """`preferences` or `feedback`, if the policy learns from those directly."""
        return self.policy.learns_from if self.policy.learns_from in ("preferences", "feedback") else None

    @property
    def method_name(self) -> str:
        return self.policy.method if self.tunes_policy else "sft"

    @property
    def tunes_policy(self) -> bool:
        return bool(self.has_reward or self.policy.has_own_aim or self.policy.learns_from != "prompts")

    @property
    def learned_roles(self) -> list[str]:
        """The roles whose rows shape the model. Prompts that only measure it do not."""
        samples = self.label or (self.tunes_policy and self.policy.learns_from == "prompts")
        return [role for role in self.data.roles if role != "prompts" or samples]

    @property
    def learns_from_texts(self) -> bool:
        return self.policy.learns_from == "texts"

    @property
    def rewards_in_texts(self) -> bool:
        return self.learns_from_texts and not self.has_reward

    @property
    def backbone(self) -> str:
        return self.reward.model or self.model

    @property
    def reward_training(self) -> RewardSettings:
        return RewardSettings(**{key.name: getattr(self.reward, key.name) for key in fields(RewardSettings)})

    @property
    def scorers(self) -> dict[str, ScorerSpec]:
        """Every single scorer that reads responses to the run's own prompts, by its key. Suites have their own."""
        features = self.policy.named_constraints() | self.policy.named_features()
        named = {
            "label.scorer": self.label.scorer if self.label else None,
            "reward.scorer": self.reward.scorer,
            "evaluate.judge": self.evaluate.judge,
        } | {f"the scorer of {name}": each.scorer for name, each in features.items()}
        return {inner: leaf for key, spec in named.items() if spec for inner, leaf in spec.leaves(key).items()}

    @property
    def key_variables(self) -> list[str]:
        """The environment variables that scorers and a teacher name in `key_env`."""
        of_suites = (leaf for suite in self.evaluate.suites.values() for leaf in suite.scorer.leaves("").values())
        teacher = self.policy.named_teacher()
        specs = [*self.scorers.values(), *of_suites, *([teacher] if isinstance(teacher, Spec) else [])]
        return sorted({name for spec in specs for name in spec.key_variables()})

    def role_of(self, stage: str) -> str:
        """Return the data that a training stage learns from."""
        graded = "feedback" if self.data.feedback else "preferences"
        return {"sft": "demonstrations", "train-reward": graded}.get(stage, self.policy.learns_from)

    def written(self, relocate: Callable[[Kind, str], str] | None = None) -> dict[str, Any]:
        """As a user would write it: without defaults, so that the method can still be changed."""
        values = dump(self, relocate, exclude_defaults=True)
        policy = values.get("policy", {}) | {"method": self.policy.method}
        return values | {"policy": policy, "store": self.store, "tracking_uri": self.tracking_uri}

    def public(self) -> dict[str, Any]:
        """As JSON, without the two keys that may hold credentials."""
        return self.model_dump(mode="json", exclude={"tracking_uri": True, "platform": {"webhook"}})

    @model_validator(mode="after")
    def _without_idle_sections(self) -> Self:
        """A run's record spells out every section with its release's defaults, even those that the run did not use."""
        if not self.model_fields_set >= {"sft", "reward", "normalize", "cache", "policy", "monitor"}:
            return self
        idle: dict[str, Any] = {} if self.data.demonstrations else {"sft": SFTSettings()}
        return self.model_copy(update=idle | ({} if self.tunes_policy else {"policy": _default_policy()}))

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        data = self.data
        if self.label and data.preferences:
            raise ValueError("label and data.preferences both give comparisons. Keep one.")
        if self.environment and self.label:
            raise ValueError("label compares single answers, not conversations. With an environment, set a scorer.")
        if self.environment and self.generation.stop:
            raise ValueError("in an environment, a turn ends as its chat template says. Remove generation.stop.")
        if self.label and self.reward.scorer and not self.policy_data:
            raise ValueError("label makes data for a reward model, which reward.scorer replaces. Keep one.")
        if self.reward.scorer and (self.reward.model or self.reward.min_accuracy):
            raise ValueError("reward.scorer replaces the reward model, so remove reward's other keys.")
        for role, source in data.validation or ():
            if source and role not in ("source", "prompts", *data.roles, *["preferences"] * bool(self.label)):
                raise ValueError(f"data.validation.{role} tests what is learned from data.{role}. Set that too.")
        if self.policy_data == "preferences" and not (data.preferences or self.label):
            raise ValueError(f"policy.method: {self.policy.method} learns from comparisons. Set data.preferences.")
        if (self.policy_data == "feedback") != bool(data.feedback) or (
            data.feedback and (data.preferences or self.label)
        ):
            takers = [name for name, path in METHODS.items() if resolve_name(path).learns_from == "feedback"]
            raise ValueError(f"data.feedback and method {' or '.join(takers)} go together, without comparisons.")
        if self.policy_data and not self.trains_referee and (self.reward.model or self.reward.min_accuracy):
            raise ValueError(f"policy.method: {self.policy.method} trains no reward model, so remove reward's keys.")
        if self.sft != SFTSettings() and not data.demonstrations:
            raise ValueError("sft learns from demonstrations. Set data.demonstrations.")
        if self.learns_from_texts and not data.texts:
            raise ValueError(f"policy.method: {self.policy.method} learns from a corpus. Set data.texts.")
        if not self.tunes_policy and (not data.demonstrations or self.policy != _default_policy()):
            raise ValueError(
                "there is nothing to learn from. Set data.preferences, label or reward.scorer, "
                "or policy.constraints for a method that takes them. data.demonstrations alone needs no policy section."
            )
        if self.promote and self.rewards_in_texts and not self.evaluate.judge:
            raise ValueError("promote needs a scorer to compare models by. Set evaluate.judge.")
        return self

    @model_validator(mode="after")
    def _can_go_on(self) -> Self:
        if self.start == "champion" and self.learns_from_texts:
            raise ValueError(f"policy.method: {self.policy.method} cannot go on from a champion. Remove `start`.")
        if self.start == "champion" and not self.learned_roles:
            raise ValueError("start: champion trains on new rows, and this config has none. Set data.prompts.")
        return self

    @model_validator(mode="after")
    def _can_quantize(self) -> Self:
        for name in ("sft", "reward", "policy"):
            if (section := getattr(self, name)).quantize and section.fsdp:
                raise ValueError(f"quantized weights cannot be sharded. Remove {name}.quantize or {name}.fsdp.")
        if self.policy.quantize and self.generation.engine != Generation.engine:
            raise ValueError("only the built-in sampler reads quantized weights. Remove generation.engine.")
        return self

    @model_validator(mode="after")
    def _holds_no_key(self) -> Self:
        for pod in (self.platform, *self.platform.stages.values()) if self.platform else ():
            if held := [name for name in self.key_variables if name in (pod.env or {})]:
                raise ValueError(f"{held[0]} is a credential, and the config is no secret. Put it in platform.secret")
        return self


def default_tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
