"""Every key of the config. Settings that the training core takes are declared there, and extended here."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from trimtab.config.locations import DataSource, Kind, ModelSource, StoreLocation, Text, TrackingLocation, dump
from trimtab.config.platform import Platform
from trimtab.config.scorers import ConstraintSpec, FeatureSpec, Name, ScorerSpec, Section
from trimtab.methods.settings import (
    DPGSettings,
    GRPOSettings,
    ILQLSettings,
    MonitorSettings,
    PPOSettings,
    RewardSettings,
    RLOOSettings,
)
from trimtab.models.settings import Generation, Precision
from trimtab.setting import setting

Role = Literal[
    "prompt",
    "chosen",
    "rejected",
    "responses",
    "best",
    "ratings",
    "ranks",
    "ranking",
    "first",
    "second",
    "winner",
    "text",
    "response",
    "reward",
]
_REWARD_METRICS = ("accuracy", "calibration_error", "length_correlation", "validation_loss", "validation_rows")
_NORMALIZE_METRICS = ("gain", "bias", "length_correlation")
_TAKEN_NAMES = {"kl", "reward", "judge", "length", "finished", "repetition", "entropy", "loss", "z", "alarm"}


def _has_prompt(template: str) -> str:
    if "{prompt}" not in template:
        raise ValueError('it must hold {prompt}, as in "{prompt}\\n\\nTL;DR:"')
    return template


Template = Annotated[str, AfterValidator(_has_prompt)]


class Data(Section):
    preferences: DataSource | None = Field(None, description="Comparisons to train a reward model on.")
    validation: DataSource | None = Field(None, description="Comparisons to test it on. Default: split off.")
    prompts: DataSource | None = Field(
        None, description="Default: the preferences' prompts, else the texts' openings, else one empty prompt."
    )
    texts: DataSource | None = Field(None, description="The corpus for ILQL.")
    prompt_template: Template = Field("{prompt}", description="Wraps every plain-text prompt, in every stage.")
    columns: dict[Role, Text] = Field({}, description="Your columns' names, by role.")
    max_length: int = Field(512, ge=4, description="Tokens of prompt and response, or the model's limit.")
    validation_share: float = Field(0.1, gt=0, lt=1, description="The share of prompts that is held out.")
    max_dropped_share: float = Field(0.5, ge=0, le=1, description="Dropping more of the rows is an error.")
    clean_spacing: bool = Field(False, description="Undo pre-tokenised spacing in `texts`: `did n't ,`.")
    opening_words: int = Field(3, ge=1, description="The words of a text that serve as its prompt.")


class Label(Section):
    scorer: ScorerSpec = Field(description="Picks the best of each comparison's samples.")
    comparisons: int = Field(512, ge=1, description="How many to make.")
    samples: int = Field(4, ge=2, description="Responses in each.")


@dataclass(frozen=True, kw_only=True)
class Reward(RewardSettings):
    scorer: ScorerSpec | None = setting(None, "The reward itself, in place of a trained model.")
    model: ModelSource | None = setting(None, "The backbone. Default: `model`.")
    min_accuracy: float | None = setting(None, "Below this validation accuracy, the run ends.", ge=0, le=1)


class Normalize(Section):
    samples: int = Field(256, ge=2, description="Base samples to fit on.")
    mean: float = Field(0.0, description="Their mean reward afterwards.")
    std: float = Field(1.0, gt=0, description="Their standard deviation afterwards.")


class Cache(Section):
    per_token: bool = Field(True, description="Otherwise the last token earns the whole text's reward.")


@dataclass(frozen=True, kw_only=True)
class DPGConfig(DPGSettings):
    constraints: tuple[ConstraintSpec, ...] = setting((), "What the target distribution must satisfy.")
    features: dict[Name, FeatureSpec] = field(
        default_factory=dict, metadata={"description": "More to measure, by name."}
    )

    def __post_init__(self) -> None:
        if self.divergence == "reverse_kl" and any(c.moment is None for c in self.constraints):
            raise ValueError("reverse_kl is infinite under a pointwise constraint; choose another divergence")
        names = [*self.constraint_names(), *self.features]
        if len(set(names) - _TAKEN_NAMES) < len(names):
            raise ValueError("each constraint and feature needs a name of its own, which no metric has")

    def constraint_names(self) -> list[str]:
        return [c.name or f"constraint_{number}" for number, c in enumerate(self.constraints, start=1)]


def _method(value: Any) -> str:
    return f"<{value.get('method', 'ppo') if isinstance(value, dict) else getattr(value, 'method', None)}>"


PolicyConfig = Annotated[
    Annotated[PPOSettings, Tag("<ppo>")]
    | Annotated[RLOOSettings, Tag("<rloo>")]
    | Annotated[GRPOSettings, Tag("<grpo>")]
    | Annotated[ILQLSettings, Tag("<ilql>")]
    | Annotated[DPGConfig, Tag("<dpg>")],
    Discriminator(
        _method, custom_error_type="method", custom_error_message="method must be ppo, rloo, grpo, ilql or dpg"
    ),
]


class Evaluate(Section):
    samples: int = Field(256, ge=4, description="Responses from each model.")
    judge: ScorerSpec | None = Field(None, description="A scorer that the policy is not tuned to.")


class Limit(Section):
    min: float | None = None
    max: float | None = None


class Promote(Section):
    max_kl: float | None = Field(None, ge=0, description="The most KL from the base model, in nats.")
    limits: dict[str, Limit] = Field({}, description="Bounds on `evaluate` metrics: `{distinct_2: {min: 0.6}}`.")
    samples: int = Field(256, ge=4, description="Responses from the challenger, and from the champion.")
    allow_seen_prompts: bool = Field(False, description="Compare on prompts that a model was tuned on.")


class Config(Section):
    version: Literal[1] = Field(1, description="The version of this format.")
    name: str = Field(pattern=r"^\w[\w .-]*$", max_length=200, description="The MLflow experiment and model.")
    model: ModelSource = Field(description="A hub id, a folder, or an `s3://` or `models:/` URI.")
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
    label: Label | None = None
    reward: Reward = Reward()
    normalize: Normalize = Normalize()
    cache: Cache = Cache()
    generation: Generation = Generation()
    policy: PolicyConfig = PPOSettings()
    monitor: MonitorSettings = MonitorSettings()
    evaluate: Evaluate = Evaluate()
    promote: Promote | None = None
    platform: Platform | None = None

    @property
    def trains_reward(self) -> bool:
        return bool(self.data.preferences or self.label) and not self.reward.scorer

    @property
    def has_reward(self) -> bool:
        return self.trains_reward or self.reward.scorer is not None

    @property
    def offline(self) -> bool:
        return isinstance(self.policy, ILQLSettings)

    @property
    def rewards_in_texts(self) -> bool:
        return self.offline and not self.has_reward

    @property
    def backbone(self) -> str:
        return self.reward.model or self.model

    @property
    def reward_training(self) -> RewardSettings:
        return RewardSettings(**{key.name: getattr(self.reward, key.name) for key in fields(RewardSettings)})

    def written(self, relocate: Callable[[Kind, str], str] | None = None) -> dict[str, Any]:
        """As a user would write it: without defaults, so that the method can still be changed."""
        values = dump(self, relocate, exclude_defaults=True)
        policy = values.get("policy", {}) | {"method": self.policy.method}
        return values | {"policy": policy, "store": self.store, "tracking_uri": self.tracking_uri}

    def public(self) -> dict[str, Any]:
        """As JSON, without the two keys that may hold credentials."""
        return self.model_dump(mode="json", exclude={"tracking_uri": True, "platform": {"webhook"}})

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        data, constrained = self.data, isinstance(self.policy, DPGConfig) and self.policy.constraints
        if self.label and data.preferences:
            raise ValueError("label and data.preferences both give comparisons. Keep one.")
        if self.label and self.reward.scorer:
            raise ValueError("label makes data for a reward model, which reward.scorer replaces. Keep one.")
        if self.reward.scorer and (self.reward.model or self.reward.min_accuracy):
            raise ValueError("reward.scorer replaces the reward model, so remove reward's other keys.")
        if data.validation and not (data.preferences or self.label):
            raise ValueError("data.validation tests a reward model, so it needs data.preferences or label.")
        if self.offline and not data.texts:
            raise ValueError("policy.method: ilql learns from a corpus. Set data.texts.")
        if not (self.has_reward or constrained or self.offline):
            raise ValueError(
                "there is nothing to learn from. Set data.preferences, label or reward.scorer, "
                "or policy.constraints with policy.method: dpg."
            )
        if self.promote and not (self.has_reward or constrained or self.evaluate.judge):
            raise ValueError("promote needs a scorer to compare models by. Set evaluate.judge.")
        for name in self.promote.limits if self.promote else ():
            self._check_metric(name)
        if self.monitor.stop_early and not (self.evaluate.judge and self.has_reward):
            raise ValueError("monitor.stop_early compares a reward with a judge. Set both.")
        return self

    def _check_metric(self, name: str) -> None:
        """A limit on a metric that `evaluate` will not report could never hold."""
        known = ["kl", "kl_original", "length", "finished", "repetition", *(f"distinct_{n}" for n in (1, 2, 3))]
        known += ["reward", "win_rate"] if self.has_reward else []
        known += ["judge", "judge_positive", "judge_win_rate"] if self.evaluate.judge else []
        known += self.policy.constraint_names() if isinstance(self.policy, DPGConfig) else []
        known += [f"reward/{metric}" for metric in _REWARD_METRICS] if self.trains_reward else []
        known += [f"normalize/{metric}" for metric in _NORMALIZE_METRICS] if self.has_reward else []
        if re.sub(r"^evaluate/|(_base)?(_low|_high)?$", "", name) not in known:
            raise ValueError(f"promote.limits: this run will not measure {name}. Use one of {', '.join(known)}.")


def default_tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
