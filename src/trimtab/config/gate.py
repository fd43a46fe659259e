"""The `evaluate` and `promote` sections."""

from typing import Literal

from pydantic import Field

from trimtab.config.scorers import ScorerSpec
from trimtab.config.section import Section


class Evaluate(Section):
    samples: int = Field(256, ge=4, le=10**6, description="Responses from each model.")
    judge: ScorerSpec | None = Field(None, description="A scorer that the policy is not tuned to.")


class Limit(Section):
    min: float | None = None
    max: float | None = None


class Promote(Section):
    max_kl: float | None = Field(None, ge=0, description="The most KL from the base model, in nats.")
    limits: dict[str, Limit] = Field({}, description="Bounds on `evaluate` metrics: `{distinct_2: {min: 0.6}}`.")
    samples: int = Field(256, ge=4, le=10**6, description="Responses from the challenger, and from the champion.")
    allow_seen_prompts: bool = Field(False, description="Compare on prompts that a model was tuned on.")
    approval: Literal["automatic", "manual"] = Field(
        "automatic", description="With `manual`, a version that passes the gate waits for `trimtab approve`."
    )
