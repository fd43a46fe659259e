"""One run of the pipeline. Its steps share no disk, so they tell each other all through these records.

STORE/runs/NAME/begun.json      the config, and when and where it began
                mlflow.json     its run's id, if MLflow answered then
                plan.json       the pinned inputs, the derived settings, the stages to run, and their keys
                advice.json     warnings about its settings, from before any stage
                STAGE.json      a stage's result
                failure.json    the last step that failed, and why
                outcome.json    how it ended
                abandoned.json  there if its exit handler never ran, and another command closed it
                webhook.json    there once the call of its webhook is taken care of
STORE/open/SERVER/NAME          there until MLflow and the webhook have been told all of that
"""

import os
import re
import socket
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from trimtab.config.changing import with_settings
from trimtab.config.reading import assign, checked
from trimtab.config.schema import Config
from trimtab.errors import InputError
from trimtab.redaction import without_login
from trimtab.runtime import pod_environment
from trimtab.runtime.webhook import webhook_of
from trimtab.runtime.workflow import Workflow
from trimtab.store.artifacts import Store
from trimtab.store.hashing import digest
from trimtab.tracking.run import Run
from trimtab.versions import __version__, from_json, to_json

Record = dict[str, Any]

_NAME = re.compile(r"\w[\w.-]*")


class Execution:
    def __init__(self, given: Config, name: str) -> None:
        """`given` says where the store and MLflow are. The config that counts is the one it began with."""
        if not _NAME.fullmatch(name):
            raise InputError(f"The execution's name, {name!r}, may hold only letters, digits and _.-")
        self.given, self.name, self.store = given, name, Store(given.store)

    def begin(self, config: Config, processes: int | None = None, force: Sequence[str] = ()) -> None:
        """A local run says how many processes train. An orchestrated one has one for each GPU of the pod.

        `force` names the stages to make again.
        """
        process, orchestrated, platform = psutil.Process(), processes is None, config.platform
        record = {
            "config": config.public(),
            "time": time.time(),
            "code_version": __version__,
            "image": os.environ.get(pod_environment.IMAGE) or (orchestrated and platform and platform.image),
            "mutex": os.environ.get(pod_environment.MUTEX),
            "workflow": Workflow.own(),
            "has_webhook": bool(webhook_of(self.given)),
            "process": None if orchestrated else [socket.gethostname(), process.pid, process.create_time()],
            "processes": processes,
            "force": list(force),
        }
        if self.store.storage.write(self._uri("begun"), to_json(record), only_if_new=True):
            self.mark_open()

    @cached_property
    def begun(self) -> Record:
        if not self.read("begun"):
            self.begin(self.given)
        return self.read("begun")

    @cached_property
    def config(self) -> Config:
        """The config that it began with and, once it has been planned, the settings that the plan derived."""
        return with_settings(self.unplanned, {path: choice["value"] for path, choice in self.choices.items()})

    @cached_property
    def unplanned(self) -> Config:
        values = self.begun["config"] | {"tracking_uri": self.given.tracking_uri}
        return checked(Config, values, self._uri("begun"))

    @property
    def choices(self) -> Record:
        """Each derived setting's `value` and `why`."""
        return self.read("plan").get("choices", {})

    @property
    def recorded_config(self) -> Record:
        """`config` as JSON, with only the keys of the release that began the run. MLflow cannot change a parameter."""
        values = dict(self.begun["config"])
        for path, choice in self.choices.items():
            assign(values, path, choice["value"])
        return values

    def write_plan(self, plan: Record) -> None:
        self.write("plan", plan)
        vars(self).pop("config", None)

    def read(self, record: str) -> Record:
        stored = self.store.storage.read(self._uri(record))
        return from_json(stored, self._uri(record)) if stored else {}

    def write(self, record: str, values: Record) -> None:
        self.store.storage.write(self._uri(record), to_json(values))

    def erase(self, record: str) -> None:
        self.store.storage.delete(self._uri(record))

    def results(self) -> dict[str, Record]:
        stages = self.read("plan").get("stages", {})
        return {stage: result for stage in stages if (result := self.read(stage))}

    def open_run(self) -> Run:
        return Run(self.given.tracking_uri, self.config.name, self.name, self.begun["time"])

    def mark_open(self) -> None:
        self.store.storage.write(self._marker, b"")

    def mark_logged(self) -> None:
        self.store.storage.delete(self._marker)

    @property
    def owes_webhook(self) -> bool:
        return bool(self.begun.get("has_webhook")) and not self.read("webhook")

    def claim_webhook(self) -> bool:
        """Return True for just one of the commands that would call the webhook."""
        return self.store.storage.write(self._uri("webhook"), to_json({"time": time.time()}), only_if_new=True)

    @property
    def is_closed(self) -> bool:
        """A stopped pod stores an outcome but calls no webhook, since a retry may follow."""
        return bool(self.read("outcome")) and not self.owes_webhook

    def others_open(self) -> list["Execution"]:
        """The executions with this store and this MLflow that it has not been told the end of."""
        names = [Path(uri).name for uri in self.store.storage.files(self._marker.rpartition("/")[0])]
        return [Execution(self.given, name) for name in names if name != self.name and _NAME.fullmatch(name)]

    def was_killed(self) -> bool:
        """True for a local run on this computer whose process is gone, and for a workflow that is over.

        Where the cluster cannot be asked, a workflow counts as over once it is past all its limits.
        """
        if not self.is_local:
            if (workflow := self.begun.get("workflow")) and Workflow(*workflow).is_over():
                return True
            platform = self.config.platform
            steps = ["start", *self.read("plan").get("stages", {}), "finish"]
            return platform is not None and time.time() > self.begun["time"] + platform.longest_run(steps)
        host, pid, created = self.begun["process"]
        try:
            return host == socket.gethostname() and abs(psutil.Process(pid).create_time() - created) > 2
        except psutil.NoSuchProcess:
            return True

    def displaced(self, other: "Execution") -> bool:
        """True if this execution holds the mutex that the other one held, which must therefore have ended."""
        return bool(mutex := self.begun.get("mutex")) and other.begun.get("mutex") == mutex

    @property
    def is_local(self) -> bool:
        return self.begun["process"] is not None

    @property
    def folder(self) -> str:
        return f"{self.store.root}/runs/{self.name}"

    @property
    def _marker(self) -> str:
        return f"{self.store.root}/open/{digest(without_login(self.given.tracking_uri))[:16]}/{self.name}"

    def _uri(self, record: str) -> str:
        return f"{self.folder}/{record}.json"


def executions(config: Config) -> list[Execution]:
    """Return those of every config that uses this one's store, newest first."""
    store = Store(config.store)
    names = [uri.split("/")[-2] for uri in store.storage.files(f"{store.root}/runs") if uri.endswith("/begun.json")]
    found = [Execution(config, name) for name in names]
    for execution in found:
        execution.begun = execution.read("begun")  # left to itself, it would begin a run anew that was just deleted
    return sorted((each for each in found if each.begun), key=lambda each: -each.begun["time"])
