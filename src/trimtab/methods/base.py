"""How a method of tuning is declared.

A declaration is the method's settings, with hooks that say what it learns from and how to build it. Reading a config
must stay quick, so a declaration imports torch only inside those hooks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from trimtab.config.core import Training
from trimtab.config.rates import POLICY_GRADIENT
from trimtab.config.setting import Planned, planned, setting
from trimtab.config.sizing import FEWEST_STEPS, Choice, Choices, Workload, batch_for, clamp, steps_for
from trimtab.data.content import Prompt
from trimtab.scorers.base import Scorer
from trimtab.tracking.events import Subscriber

if TYPE_CHECKING:
    from torch import Tensor

    from trimtab.config.scorers import ConstraintSpec, FeatureSpec
    from trimtab.data.token_tables import Records
    from trimtab.models.memory import Memory
    from trimtab.models.policy import Policy
    from trimtab.sampling.sampler import Samples
    from trimtab.scorers.scoring import Constraint, Feature
    from trimtab.training.loop import Learner

PROMPTS_A_RESPONSE = 32  # the plan adds a response to the batch for every so many prompts
MOST_RESPONSES, MOST_STEPS = 512, 1024


@dataclass(frozen=True)
class Task:
    """All that a method is given to work with."""

    policy: Policy
    prompts: Sequence[Prompt]
    reward: Scorer | None
    seed: int
    constraints: Sequence[Constraint] = ()
    features: Sequence[Feature] = ()  # measured, but not tuned to
    rows: Records[Any] | None = None  # the table that the method learns from, if it samples nothing
    emit: Subscriber = lambda event: None
    held_out_rows: Records[Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Method(Training):
    # "prompts", which it samples responses to; "texts", with cached rewards; "preferences"; or "feedback"
    learns_from: ClassVar[str] = "prompts"
    policy_class: ClassVar[str] = "trimtab.models.policy:Policy"
    curves: ClassVar[dict[str, str]] = {}  # the titles of its own metrics that the report draws
    smallest_batch: ClassVar[int] = 8  # that the plan chooses

    method: str
    batch_size: Planned[int] = planned("Responses a step.", ge=1, le=65_536)
    publish: Literal["merged", "adapter"] = setting("merged", "With `lora_rank`: a whole model, or the adapter alone.")

    def __post_init__(self) -> None:
        if self.publish == "adapter" and not self.lora_rank:
            raise ValueError("publish: adapter needs lora_rank, since full tuning makes no adapter")

    def choices(self, workload: Workload) -> Choices:
        batch = batch_for(workload.rows, self.smallest_batch, bool(self.lora_rank))
        return super().choices(workload) | {"batch_size": batch}

    def build(self, task: Task) -> Learner[Any]:
        raise NotImplementedError

    def extra_bytes(self, memory: Memory) -> float:
        """Return the memory that it holds beside the policy. Most methods hold a frozen reference."""
        return memory.copy()

    def named_constraints(self) -> dict[str, ConstraintSpec]:
        return {}

    def named_features(self) -> dict[str, FeatureSpec]:
        return {}

    def sample_variants(self, policy: Policy, prompts: Sequence[Prompt], seed: int) -> dict[str, Samples]:
        """Return samples for each other way to sample the tuned policy. The `evaluate` stage scores them."""
        return {}

    def row_logprobs(self, policy: Policy, rows: Records[Any]) -> Tensor:
        """Return the log-probabilities of the responses in held-out rows: [rows, most responses]."""
        raise NotImplementedError

    def row_accuracy(self, log_ratios: Tensor, rows: Records[Any]) -> Tensor:
        """Return one number for each row, whose mean is the accuracy. Without a scorer, the gate uses it."""
        raise NotImplementedError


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
