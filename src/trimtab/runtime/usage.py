"""Work out what is still in use: which runs and registered versions, and so which artifacts."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trimtab.config.schema import Config
from trimtab.errors import InputError
from trimtab.models.lineage import tuned_by
from trimtab.redaction import redacted
from trimtab.registry.client import Registry, search_versions
from trimtab.registry.versions import ARTIFACT_URI, BASE_DIGEST, DIGEST, Version, number_of, predecessors
from trimtab.runtime.execution import Execution, Record, executions
from trimtab.stages.catalog import STAGES
from trimtab.store.artifacts import ORIGIN, Artifact
from trimtab.tracking.run import find_run

DAY = 86400
MODELS = ("sft", "train-reward", "normalize", "tune-policy")  # their artifacts outlast the traces that they learned


@dataclass(frozen=True, eq=False)
class PastRun:
    execution: Execution
    name: str  # its config's
    plan: Record
    days_over: float  # since it ended; negative while it runs
    met_the_gate: bool

    @classmethod
    def of(cls, execution: Execution) -> "PastRun":
        ended = execution.read("outcome").get("ended") or (execution.was_killed() and execution.begun["time"])
        days = max(0, time.time() - ended) / DAY if ended else -1
        name, plan = execution.begun["config"]["name"], execution.read("plan")
        return cls(execution, name, plan, days, bool(execution.read("promote")))

    @property
    def keys(self) -> set[str]:
        return set(self.plan.get("keys", {}).values()) | self.snapshots

    @property
    def snapshots(self) -> set[str]:
        pins = [pin for name, pin in self.plan.get("pins", {}).items() if name.startswith("traces ")]
        return {uri.split("/")[-3] for pin in pins for uri in pin["files"]}

    def keys_of(self, *stages: str) -> dict[str, str]:
        return {stage: key for stage, key in self.plan.get("keys", {}).items() if stage in stages}

    @property
    def policy_key(self) -> str | None:
        keys = self.plan.get("keys", {})
        return keys.get(tuned_by(keys))

    @cached_property
    def in_mlflow(self) -> Any | None:
        return find_run(self.execution.given.tracking_uri, self.name, self.execution.name)


class Usage:
    """One look at the store's runs and at the registry. Without `retention`, no run or version expires."""

    def __init__(self, config: Config) -> None:
        self.config, self.retention = config, config.retention
        # Runs first: one that ends after this has registered its version by the time that versions are listed.
        self.runs = [PastRun.of(execution) for execution in executions(config)]
        self.versions = search_versions(config.tracking_uri)

    def require_known_store(self, stored: set[str]) -> None:
        """Refuse a registry that has no trace of this store, since every model there would look unused."""
        if gated := [run for run in self.runs if run.met_the_gate]:
            is_known = any(run.policy_key in self._registered_keys or run.in_mlflow for run in gated)
        else:
            is_known = not stored or bool(stored & self._registered_keys) or any(run.in_mlflow for run in self.runs)
        if not is_known:
            raise InputError(
                f"MLflow at {redacted(self.config.tracking_uri)} does not know the runs that made {self.config.store}, "
                "so it cannot say which models are in use. Nothing was deleted. Set tracking_uri or "
                "MLFLOW_TRACKING_URI to the one that they used."
            )

    @cached_property
    def gated_elsewhere(self) -> list[PastRun]:
        """The runs that registered a model in another MLflow. It may serve there, even if it has expired here."""
        return [run for run in self.runs if run.met_the_gate and not run.in_mlflow]

    @cached_property
    def old_runs(self) -> list[PastRun]:
        """This config's runs from before `retention.days`. The last run is never old: the next one builds on it."""
        own = [run for run in self.runs if run.name == self.config.name][1:]
        return [run for run in own if not self._is_recent(run.days_over) and run not in self.gated_elsewhere]

    @cached_property
    def expiring_runs(self) -> list[PastRun]:
        """The old runs, less those that hold the files of a version that stays."""
        holders = {version.run_id for version in self.kept_versions}
        return [run for run in self.old_runs if not (run.in_mlflow and run.in_mlflow.run_id in holders)]

    @cached_property
    def expiring_versions(self) -> list[Version]:
        return [version for version in self.versions if not version.is_expired and version not in self.kept_versions]

    @cached_property
    def kept_versions(self) -> list[Version]:
        """The versions, of any model, that keep their files."""
        whole = [version for version in self.versions if not version.is_expired]
        own = [version for version in self.versions if version.model == self.config.name and DIGEST in version.tags]
        wanted = self._wanted(own) if self.retention else {version.number for version in own}
        kept = [version for version in whole if version not in own or version.number in wanted]
        # An adapter needs its base, and a copy under another name shares the files of its original.
        for user in kept:  # it grows meanwhile
            kept += [version for version in whole if version not in kept and _relies_on(user, version)]
        return kept

    def needed_keys(self, days: float) -> set[str]:
        """Return the keys that a kept version uses, or a run that ended less than `days` ago."""
        runs = self.live_runs(days)
        uris = [uri for version in self.kept_versions for uri in version.tags.values()]
        uris += [uri for run in runs for uri in _pinned(run.plan)]
        quoting = {key for run in self.outdated_runs(days) for key in run.keys - {*run.keys_of(*MODELS).values()}}
        return {key for run in runs for key in run.keys} | (set(self._keys_behind(uris)) - quoting)

    def live_runs(self, days: float) -> list[PastRun]:
        runs = [run for run in self.runs if run.days_over < days or run in self.gated_elsewhere]
        own = [run for run in self.runs if run.name == self.config.name]
        runs += own if self.retention else [run for run in own[:1] if run.snapshots]  # the next snapshot builds on its
        return [run for run in runs if run not in self.old_runs]

    def outdated_runs(self, days: float) -> list[PastRun]:
        """The runs on traces that no live run reads any more. Some of those may since have been deleted."""
        current = {key for run in self.live_runs(days) for key in run.snapshots}
        return [run for run in self.runs if not run.snapshots <= current]

    def _wanted(self, own: list[Version]) -> set[int]:
        """Return the versions that `retention` keeps for their own sake."""
        assert self.retention
        registry = Registry(self.config.tracking_uri, self.config.name)
        champion = registry.champion()
        earlier = predecessors(champion, own)[: self.retention.champions] if champion else []
        pending = [version for version in own if version.is_pending(number_of(champion))][-1:]

        last = [run for run in self.runs if run.name == self.config.name][:1]
        runs = last + [run for run in self.runs if self._is_recent(run.days_over)]
        keys = {run.policy_key for run in runs} - {None}
        others = [run for run in self.runs if run.name != self.config.name]
        digests = {pin["digest"] for run in runs + others for pin in run.plan.get("pins", {}).values()}
        recent = [
            version
            for version in own
            if self._is_recent((time.time() - version.created) / DAY)
            or version.digest in digests
            or _policy_key(version) in keys
        ]
        return registry.aliased() | {version.number for version in (*earlier, *pending, *recent)}

    def _is_recent(self, days: float) -> bool:
        return days < (self.retention.days if self.retention else math.inf)

    @cached_property
    def _registered_keys(self) -> set[str]:
        return {key for version in self.versions if (key := _policy_key(version))}

    def _keys_behind(self, texts: Iterable[str]) -> Iterator[str]:
        """Yield the keys of the artifacts that these name, and of all that those were made from."""
        waiting, seen = set(texts), set()
        while waiting:
            seen.add(uri := waiting.pop())
            if len(parts := uri.rstrip("/").split("/")) <= 3 or parts[-3] not in STAGES:
                continue
            yield parts[-2]
            if artifact := self._open(uri):
                origin = artifact.read(ORIGIN)
                made_from = {*artifact.manifest.inputs.values(), origin.get("base", "")}
                waiting |= {*made_from, *_pinned(origin.get("scorers", {}))} - seen

    def _open(self, uri: str) -> Artifact | None:
        """Look in this store, which may have moved. Then in a neighbouring one, whose work may build on this one's."""
        store = self.config.store
        if artifact := Artifact.at("/".join([store, *uri.rstrip("/").split("/")[-3:]])):
            return artifact
        is_near = "://" not in uri or uri.split("/")[:3] == store.split("/")[:3]  # on this disk, or in this bucket
        with suppress(InputError, PermissionError):  # another team's may be closed to us
            return Artifact.at(uri) if is_near else None
        return None


def _policy_key(version: Version) -> str | None:
    uris = {tag.removeprefix(ARTIFACT_URI): uri for tag, uri in version.tags.items() if tag.startswith(ARTIFACT_URI)}
    uri = uris.get(tuned_by(uris))
    return uri.split("/")[-2] if uri else None


def _relies_on(user: Version, other: Version) -> bool:
    shares_files = user.run_id == other.run_id or user.source in (other.uri, other.source)
    return shares_files or other.tags.get(DIGEST) in user.tags.get(BASE_DIGEST, "").split()


def _pinned(record: Record) -> list[str]:
    return [pin.partition(" ")[2] for pin in record.get("pins", {})]
