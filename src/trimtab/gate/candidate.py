"""The run whose model the gate judges, and a record of what that model was made with."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from trimtab.config.schema import Config
from trimtab.data.roles import Roles
from trimtab.data.sources import Sources
from trimtab.data.token_tables import Prompts
from trimtab.gate.recipe import subject_digest
from trimtab.methods.teachers import Teacher
from trimtab.models.roles import Models
from trimtab.registry.versions import MADE_WITH, RELEASE
from trimtab.rollouts.environment import Environment
from trimtab.rollouts.source import Loaders
from trimtab.scorers.loading import Scorers
from trimtab.store.artifacts import Artifact, Store
from trimtab.tracking.events import Subscriber
from trimtab.tracking.run import Run
from trimtab.versions import __version__

SUBJECTS = {
    "model": "the base model",
    "reward": "the reward",
    "judge": "the judge",
    "generation": "the generation settings",
    "tuning": "the tuning settings",
    "data": "the data",
    "environment": "the environment",
}


class Candidate(Protocol):
    key: str  # names this gate: its settings, its data and its challenger
    config: Config
    inputs: dict[str, Artifact]
    store: Store
    sources: Sources

    def input(self, stage: str) -> Path: ...

    @property
    def emit(self) -> Subscriber: ...

    @property
    def open_run(self) -> Callable[[], Run]: ...

    @property
    def whole_config(self) -> Config: ...

    @property
    def hashed_settings(self) -> dict[str, Any]: ...

    @property
    def upstream_metrics(self) -> dict[str, Any]: ...

    @property
    def models(self) -> Models: ...

    @property
    def scorers(self) -> Scorers: ...

    @property
    def environment(self) -> Environment | None: ...

    @property
    def prompts(self) -> Prompts: ...

    @property
    def roles(self) -> Roles: ...

    def teacher(self) -> Teacher: ...

    @property
    def measures(self) -> Loaders: ...


def made_with(run: Candidate) -> dict[str, str]:
    """Return the tags for a version: a digest of each subject, by the content of its files and not their names."""
    values = run.hashed_settings
    trained = run.inputs.get("train-reward") if "normalize" in run.inputs else None
    subjects = {
        "model": values["model"],
        "reward": trained.manifest.key if trained else values["reward"]["scorer"],
        "judge": values["evaluate"]["judge"],
        "generation": values["generation"],
        "tuning": [values.get(section) for section in ("policy", "sft", "normalize", "seed")],
        "data": [values["data"], values["label"]],
        "environment": values["environment"],
    }
    return {MADE_WITH + subject: subject_digest(value) for subject, value in subjects.items()} | {RELEASE: __version__}


def changes_since(champion: Mapping[str, str], challenger: Mapping[str, str]) -> str:
    """Say in a sentence how two versions' tags differ."""
    if champion.get(RELEASE) != challenger[RELEASE]:
        return "Another release of trimtab made the champion, so what else has changed since is not known."
    changed = [
        words
        for subject, words in SUBJECTS.items()
        if champion.get(MADE_WITH + subject) not in (None, challenger[MADE_WITH + subject])
    ]
    return f"Changed since the champion was made: {', '.join(changed) or 'nothing'}."
