"""How a method of tuning is declared: its settings, the data that it learns from, and its learner."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from trimtab.config.core import Training
from trimtab.config.setting import Planned, planned, setting
from trimtab.config.sizing import FEWEST_STEPS, POLICY_GRADIENT, Choice, Choices, Workload, batch_for, clamp, steps_for

if TYPE_CHECKING:  # the training core runs without pydantic
    from trimtab.config.scorers import ConstraintSpec, FeatureSpec, Spec

PROMPTS_A_RESPONSE = 32  # the plan adds a response to the batch for every so many prompts
MOST_RESPONSES, MOST_STEPS = 512, 1024


@dataclass(frozen=True, kw_only=True)
class Method(Training):
    learner: ClassVar[str]  # "module:Class", so that reading a config imports no torch
    # "prompts", which it samples responses to; "texts", with cached rewards; "preferences"; or "feedback"
    learns_from: ClassVar[str] = "prompts"
    policy_class: ClassVar[str] = "trimtab.models.policy:Policy"
    curves: ClassVar[dict[str, str]] = {}  # the titles of its own metrics that the report draws
    smallest_batch: ClassVar[int] = 8  # that the plan chooses

    method: str
    batch_size: Planned[int] = planned("Responses a step.", ge=1, le=65_536)
    publish: Literal["merged", "adapter"] = setting("merged", "With `lora_rank`: a whole model, or the adapter alone.")

    def __post_init__(self) -> None:
        if self.publish == "adapter" and not (self.lora_rank or self.quantize):
            raise ValueError("publish: adapter needs lora_rank, since full tuning makes no adapter")

    def choices(self, workload: Workload) -> Choices:
        batch = batch_for(workload.rows, self.smallest_batch, bool(self.lora_rank))
        return super().choices(workload) | {"batch_size": batch}

    def build(self, task: Any) -> Any:
        """Return the learner for a `Task`."""
        return resolve_name(self.learner)(task, self)

    def named_constraints(self) -> "dict[str, ConstraintSpec]":
        return {}

    def named_features(self) -> "dict[str, FeatureSpec]":
        return {}

    def named_teacher(self) -> "str | Spec | None":
        """Return the model or the server that it imitates."""
        return None

    @property
    def has_own_aim(self) -> bool:
        """Whether it has something to learn from without a reward."""
        return bool(self.named_constraints() or self.named_teacher())


@dataclass(frozen=True, kw_only=True)
class SamplingMethod(Method):
    rates = POLICY_GRADIENT
    smallest_batch = 32
    fewest_steps: ClassVar[int] = FEWEST_STEPS  # that the plan chooses

    steps: Planned[int] = planned("Steps of tuning.", ge=1, le=10**7)
    max_token_kl: float = setting(10.0, "A KL above this, in nats a token, ends the run.", gt=0)

    def choices(self, workload: Workload) -> Choices:
        prompts, group = workload.rows, self.group_size(workload)
        responses = clamp(prompts // PROMPTS_A_RESPONSE, self.smallest_batch, MOST_RESPONSES)
        why = f"for about {prompts:,} prompts; it grows with them, from {self.smallest_batch} to {MOST_RESPONSES}"
        batch = Choice(max(1, responses // group) * group, why)
        steps = steps_for(prompts, max(1, (self.batch_size or batch.value) // group), self.fewest_steps, MOST_STEPS)
        return super().choices(workload) | {"batch_size": batch, "steps": steps}

    def group_size(self, workload: Workload) -> int:
        """Return how many responses of a step share a prompt."""
        return 1
