"""What a stage is given to work with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from trimtab.config.core import MemorySettings
from trimtab.config.schema import Config
from trimtab.data.adapter_folders import is_adapter, with_base
from trimtab.data.preparation import columns_json
from trimtab.data.records import Reader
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

    def policy_to_tune(self, memory: MemorySettings, kind: type[Policy]) -> Policy:
        config, folder = self.config, self.starting_model()
        return base_policy(
            folder, config.data.prompt_template, config.generation, config.precision, memory, config.seed, kind
        )

    def base_policy(self, folder: Path | None = None) -> Policy:
        """Load a plain language model, by default the starting one, frozen and to sample as the config says."""
        config, folder = self.config, folder or self.starting_model()
        return frozen_policy(folder, config.data.prompt_template, config.generation, config.precision).freeze()

    def tuned_policy(self) -> Policy:
        """Load the model that this run made, frozen."""
        return self.load_policy(self.tuned_model()) if "tune-policy" in self.inputs else self.base_policy()

    def load_policy(self, folder: Path) -> Policy:
        """Load a tuned policy or adapter, frozen and to sample as this run's config says."""
        return load_policy(with_base(folder, self.sources), self.config.precision, self.config.generation).freeze()

    @cached_property
    def scorers(self) -> Scorers:
        return Scorers(self.sources, self.config.data.prompt_template, self.config.precision)

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts.read(self.input("tokenize"), self._prompt_columns)

    @property
    def whole_config(self) -> Config:
        return cast(View, self.config).unrestricted()

    def _prompt_columns(self) -> list[str]:
        data = self.whole_config.data
        reader, files = Reader(data.columns), self.sources.data(data.prompts) if data.prompts else []
        return [columns_json(reader.other_columns(row)) for row in reader.rows(files)]

    @cached_property
    def reward(self) -> Scorer | None:
        normalize = self.inputs.get("normalize")
        return self.scorers.normalized(normalize, self.config.reward.scorer) if normalize else None
