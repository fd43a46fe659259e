"""What a stage is given to work with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from trimtab.config.core import Generation, MemorySettings
from trimtab.config.schema import Config
from trimtab.data.adapter_folders import is_adapter, with_base
from trimtab.data.sources import Sources
from trimtab.data.token_tables import Prompts
from trimtab.models.policy import Policy
from trimtab.models.policy_files import base_policy, frozen_policy, load_policy
from trimtab.scorers.base import Scorer
from trimtab.scorers.loading import Scorers
from trimtab.stages.base_model import base_model
from trimtab.stages.catalog import tuned_by
from trimtab.stages.keys import View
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
    unplanned: Config  # all of it, as the user gave it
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

    def original_model(self, weights: bool = True) -> Path:
        return base_model(self.config.model, self.config.data, self.sources, weights)

    def starting_model(self) -> Path:
        """Return the model that tuning starts from, and measures its KL from: that of `sft`, if there is one."""
        return self.input("sft") if "sft" in self.inputs else self.original_model()

    def tuned_model(self) -> Path:
        """Return the model that this run made. An adapter comes joined with its base model."""
        tuned = self.input(tuned_by(self.inputs))
        # The adapter may be from a run that had the same base model elsewhere.
        return with_base(tuned, self.sources, base=self.starting_model()) if is_adapter(tuned) else tuned

    def policy_to_tune(
        self, memory: MemorySettings, kind: type[Policy], generation: Generation | None = None
    ) -> Policy:
        """Load the starting model, by default to sample as the config says."""
        config, folder, data = self.config, self.starting_model(), self.config.data
        generation, as_chat = generation or config.generation, bool(data.as_chat)
        return base_policy(
            folder, data.prompt_template, generation, config.precision, memory, config.seed, kind, as_chat
        )

    def base_policy(self, folder: Path | None = None) -> Policy:
        """Load a plain language model, by default the starting one, frozen and to sample as the config says."""
        config, folder = self.config, folder or self.starting_model()
        template, as_chat = config.data.prompt_template, bool(config.data.as_chat)
        return frozen_policy(folder, template, config.generation, config.precision, as_chat=as_chat).freeze()

    def tuned_policy(self) -> Policy:
        """Load the model that this run made, frozen."""
        return self.load_policy(self.tuned_model()) if "tune-policy" in self.inputs else self.base_policy()

    def load_policy(self, folder: Path) -> Policy:
        """Load a tuned policy or adapter, frozen and to sample as this run's config says."""
        return load_policy(with_base(folder, self.sources), self.config.precision, self.config.generation).freeze()

    @cached_property
    def scorers(self) -> Scorers:
        data = self.config.data
        return Scorers(self.sources, data.prompt_template, self.config.precision, bool(data.as_chat))

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts.read(self.input("tokenize"))

    @property
    def whole_config(self) -> Config:
        return cast(View, self.config).unrestricted()

    @cached_property
    def reward(self) -> Scorer | None:
        normalize = self.inputs.get("normalize")
        return self.scorers.normalized(normalize, self.config.reward.scorer) if normalize else None
