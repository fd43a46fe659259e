"""What a method's learner is given, and what the other stages may ask of it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from trimtab.config.methods import Method
from trimtab.data.batching import INFERENCE_TOKENS
from trimtab.data.content import Prompt
from trimtab.methods.teachers import Teacher
from trimtab.models.memory import Memory
from trimtab.models.policy import Policy
from trimtab.rollouts.environment import Environment
from trimtab.rollouts.source import RolloutSource, loaded
from trimtab.scorers.base import Scorer
from trimtab.scorers.scoring import Constraint, Feature
from trimtab.tracking.events import Subscriber
from trimtab.training.loop import B, Learner

if TYPE_CHECKING:  # the training core runs without pyarrow
    from trimtab.data.token_tables import Records


@dataclass(frozen=True)
class Task:
    policy: Policy
    prompts: Sequence[Prompt]
    reward: Scorer | None
    seed: int
    constraints: Sequence[Constraint] = ()
    features: Sequence[Feature] = ()  # measured, but not tuned to
    rows: "Records[Any] | None" = None  # the table that the method learns from, if it samples nothing
    emit: Subscriber = lambda event: None
    held_out_rows: "Records[Any] | None" = None
    check_rows: "Records[Any] | None" = None  # for the monitor
    environment: Environment | None = None
    teacher: Teacher | None = None

    def source(self, reference: Policy | None, budget: int = INFERENCE_TOKENS, group_size: int = 1) -> RolloutSource:
        scorers = loaded(reward=self.reward)
        return RolloutSource(self.policy.generation, scorers, reference, budget, self.environment, group_size)


class PolicyLearner(Learner[B]):
    """The learner of a `policy.method`. It is built from a `Task` and the method's settings."""

    def describe_target(self) -> dict[str, Any] | None:
        """Return the distribution that tuning aims at, if it has a closed form, for `generate --qrs`."""
        return None

    @staticmethod
    def extra_bytes(settings: Any, memory: Memory) -> float:
        """Return the memory that it holds beside the policy. Most methods hold a frozen reference."""
        return memory.copy()

    @staticmethod
    def variants(settings: Any, policy: Policy) -> dict[str, AbstractContextManager[None]]:
        """Return a context for each other way to sample the tuned policy, by name. `evaluate` tries them all."""
        return {}


def learner_class(method: Method) -> type[PolicyLearner[Any]]:
    return resolve_name(method.learner)
