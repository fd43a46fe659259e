"""What a stage is given to work with."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from trimtab.config.schema import Config
from trimtab.data.records import Reader
from trimtab.data.roles import Roles
from trimtab.data.sources import Sources
from trimtab.data.token_tables import Prompts
from trimtab.methods.teachers import Teacher, load_teacher
from trimtab.models.lineage import Origin
from trimtab.models.roles import Models, original_codec
from trimtab.rollouts.environment import Environment
from trimtab.rollouts.source import Loaders
from trimtab.scorers.base import Scorer
from trimtab.scorers.loading import Scorers
from trimtab.stages.catalog import by_full_name
from trimtab.stages.keys import Keys, View
from trimtab.store.artifacts import ORIGIN, Artifact, Store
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

    def record_origin(self, trained_prompts: Iterable[int], target: dict[str, Any] | None = None) -> None:
        model = self.config.model
        parent = Origin.read(
            self.input("sft") if "sft" in self.inputs else self.sources.model(self.models.champion or model)
        )
        itself = {"model": model, "pin": asdict(self.sources.pin("model", model))}
        origin = Origin(
            base=self.models.name_of_start,
            original=parent.original if parent else itself,
            trained_prompts=sorted({*trained_prompts, *(parent.trained_prompts if parent else ())}),
            normalize=self.inputs["normalize"].uri if "normalize" in self.inputs else None,
            target=target,
            scorers=self.scorers.record(),
        )
        self.write(ORIGIN, vars(origin))

    def row_counts(self, role: str | None) -> Results:
        """Return how many of a role's rows are new to the champion, and how many old ones are replayed."""
        if not (self.sources.start and role in self.whole_config.data.roles):
            return {}
        selection = self.roles.selection(str(role))
        return {"new_rows": selection.new, "replayed_rows": selection.replayed}

    def teacher(self) -> Teacher:
        """It is loaded each time, so that it is in memory no longer than it is needed."""
        return load_teacher(self.whole_config, self.models, self.scorers)

    @cached_property
    def models(self) -> Models:
        return Models(self.config, self.sources, self.inputs)

    @cached_property
    def hashed_settings(self) -> dict[str, Any]:
        """The settings that the user gave, with each file and model replaced by the hash of its content."""
        return Keys(self.unplanned, self.sources).hashed

    @property
    def upstream_metrics(self) -> dict[str, Any]:
        return by_full_name({stage: artifact.manifest.metrics for stage, artifact in self.inputs.items()})

    @cached_property
    def scorers(self) -> Scorers:
        data = self.config.data
        return Scorers(self.sources, data.prompt_template, self.config.precision, bool(data.as_chat))

    @cached_property
    def environment(self) -> Environment | None:
        settings = self.config.environment
        return Environment.of(settings, self.sources, self.whole_config.data.max_length) if settings else None

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts.read(self.input("tokenize"))

    @cached_property
    def roles(self) -> Roles:
        return roles_of(self.whole_config, self.sources)

    @property
    def whole_config(self) -> Config:
        return cast(View, self.config).unrestricted()

    @property
    def measures(self) -> Loaders:
        """The run's reward, judge and constraints, none of which is loaded yet."""
        config, scorers = self.config, self.scorers
        loaders: dict[str, Callable[[], Scorer]] = {}
        if normalize := self.inputs.get("normalize"):
            loaders["reward"] = partial(scorers.normalized, normalize, config.reward.scorer)
        elif trained := self.inputs.get("train-reward"):
            loaders["referee"] = partial(scorers.trained, trained)
        if judge := config.evaluate.judge:
            loaders["judge"] = partial(scorers.load, judge)
        for name, spec in config.policy.named_constraints().items():
            loaders[name] = partial(scorers.feature, name, spec)
        return loaders

    @cached_property
    def reward(self) -> Scorer | None:
        normalize = self.inputs.get("normalize")
        return self.scorers.normalized(normalize, self.config.reward.scorer) if normalize else None


def roles_of(config: Config, sources: Sources) -> Roles:
    return Roles(config.data, sources, Reader.of(config.data, original_codec(config, sources).tokenizer))
