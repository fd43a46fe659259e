"""The `evaluate` and `promote` sections."""

from typing import Annotated, Literal, Self, cast

from pydantic import AfterValidator, Field, model_validator

from trimtab.config.locations import DataSource
from trimtab.config.scorers import Name, ScorerSpec
from trimtab.config.section import Section
from trimtab.config.setting import PLANNED, Planned

_METRIC_SUFFIXES = ("_base", "_low", "_high", "_target")


def _suite_name(name: str) -> str:
    if name.endswith(_METRIC_SUFFIXES):
        raise ValueError(f"a suite's name cannot end in {', '.join(_METRIC_SUFFIXES)}, since metrics do. Rename it.")
    return name


class Suite(Section):
    prompts: DataSource = Field(description="Each is answered at least once. Other columns reach the scorer.")
    scorer: ScorerSpec = Field(description="Higher is better.")
    max_drop: float | None = Field(
        None, ge=0, description="A larger fall in the mean score blocks promotion. Default: any fall beyond noise."
    )


class Evaluate(Section):
    samples: Planned[int] = Field(
        cast(int, None), ge=4, le=10**6, description="Responses from each model.", json_schema_extra=PLANNED
    )
    judge: ScorerSpec | None = Field(None, description="A scorer that the policy is not tuned to.")
    suites: dict[Annotated[Name, AfterValidator(_suite_name)], Suite] = Field(
        {}, description="Behaviour that must not get worse, by name."
    )
    skip_health: list[Literal["unfinished", "repetitive", "empty", "alike", "text_loss"]] = Field(
        [], description="[Health checks](evaluation.md#health) that do not suit the task, in every stage."
    )


class Limit(Section):
    min: float | None = None
    max: float | None = None


class Promote(Section):
    max_kl: float | None = Field(None, ge=0, description="The most KL from the base model, in nats.")
    limits: dict[str, Limit] = Field({}, description="Bounds on `evaluate` metrics: `{distinct_2: {min: 0.6}}`.")
    samples: int = Field(256, ge=4, le=10**6, description="Responses from each model at the gate's first look.")
    max_samples: int | None = Field(
        None, ge=4, le=10**7, description="They double while the result is open, up to this. Default: 8 times as many."
    )
    allow_length_lead: bool = Field(False, description="Accept a lead that the length of responses alone explains.")
    allow_seen_prompts: bool = Field(False, description="Compare on prompts that a model was tuned on.")
    approval: Literal["automatic", "manual"] = Field(
        "automatic", description="With `manual`, a version that passes the gate waits for `trimtab approve`."
    )

    @property
    def sample_limit(self) -> int:
        return self.max_samples or 8 * self.samples

    @model_validator(mode="after")
    def _limit_allows_a_look(self) -> Self:
        if self.sample_limit < self.samples:
            raise ValueError(f"max_samples is below samples, which is {self.samples}. Raise one or lower the other.")
        return self
