"""What a stage is given to work with."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trimtab.config.core import MemorySettings
from trimtab.config.schema import Config
from trimtab.data.sources import Sources
from trimtab.data.token_tables import Prompts
from trimtab.models.policy import Policy
from trimtab.models.policy_files import base_policy, load_policy
from trimtab.scorers.base import Scorer
from trimtab.scorers.loading import Scorers
from trimtab.store.artifacts import Artifact, Store
from trimtab.tracking.events import Subscriber
from trimtab.tracking.run import Run
from trimtab.training.checkpoints import Checkpoints
from trimtab.versions import to_json

Results = dict[str, Any]  # a stage's metrics


@dataclass
class Job:
    key: str
    config: Config  # only the part that is in the stage's key
    inputs: dict[str, Artifact]
    folder: Path  # becomes the artifact
    store: Store
    sources: Sources
    emit: Subscriber
    checkpoints: Checkpoints
    open_run: Callable[[], Run]
    reasons: list[str] = field(default_factory=list)  # for an alarm or a verdict, in words

    def input(self, stage: str) -> Path:
        return self.sources.artifact(self.inputs[stage])

    def write(self, name: str, record: dict[str, Any]) -> None:
        (self.folder / name).write_bytes(to_json(record))

    def base_policy(self, memory: MemorySettings = MemorySettings(), kind: type[Policy] = Policy) -> Policy:
        config, folder = self.config, self.sources.model(self.config.model)
        return base_policy(
            folder, config.data.prompt_template, config.generation, config.precision, memory, config.seed, kind
        )

    def load_policy(self, folder: Path) -> Policy:
        """Load a tuned policy. It samples as it was tuned to, but within this run's memory settings."""
        policy, now = load_policy(folder, self.config.precision), self.config.generation
        policy.generation = replace(policy.generation, batch_size=now.batch_size, static=now.static, engine=now.engine)
        return policy

    @cached_property
    def scorers(self) -> Scorers:
        return Scorers(self.sources, self.config.data.prompt_template, self.config.precision)

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts.read(self.input("tokenize"))

    @cached_property
    def reward(self) -> Scorer | None:
        normalize = self.inputs.get("normalize")
        return self.scorers.normalized(normalize, self.config.reward.scorer) if normalize else None
