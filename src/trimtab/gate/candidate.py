"""What the gate needs to know of the run whose model it judges. The `promote` stage's job is one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from trimtab.config.schema import Config
from trimtab.data.sources import Sources
from trimtab.data.token_tables import Prompts
from trimtab.models.roles import Models
from trimtab.scorers.loading import Scorers
from trimtab.store.artifacts import Artifact, Store
from trimtab.tracking.events import Subscriber
from trimtab.tracking.run import Run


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
    def prompts(self) -> Prompts: ...
