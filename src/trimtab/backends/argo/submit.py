"""Apply a config's resources to Argo, start a run, and wait for its outcome."""

import json
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kubernetes.client import ApiException, CustomObjectsApi

from trimtab.backends.argo.resources import GROUP, VERSION, compile_argo, resource, resources_for
from trimtab.backends.cluster import overrides_argument, platform_of, resource_name
from trimtab.backends.graph import Json
from trimtab.backends.kube import Cluster
from trimtab.config.schema import Config
from trimtab.errors import TrimtabError
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import Failure, retry_transient
from trimtab.runtime.finish import close_abandoned
from trimtab.runtime.outcome import make_outcome
from trimtab.runtime.workflow import ENDED

log = logging.getLogger(__name__)

SECONDS_BETWEEN_POLLS = 2


@dataclass(frozen=True)
class ArgoSubmission:
    config: Config
    cluster: Cluster
    upload: bool = False

    def schedule(self) -> Record:
        self._apply()
        name = resource_name(self.config)
        return {"cron_workflow": name, "namespace": self.cluster.namespace, "cron": platform_of(self.config).schedule}

    def run(self, overrides: dict[str, Any], wait: bool, until: str = "") -> Record:
        """Start one run. With `until`, that run alone ends after that stage."""
        arguments = overrides_argument(self.config, overrides)
        template = self._apply()
        # The run carries its whole spec. Argo may not have seen a new template yet, and a later submission must not
        # change the run while it waits for its turn.
        values = {each["name"]: each["value"] for each in template["spec"]["arguments"]["parameters"]} | arguments
        spec, values["until"] = resources_for(self.config, values["config"], until)[0]["spec"], until
        spec["arguments"] = {"parameters": [{"name": name, "value": value} for name, value in values.items()]}
        workflow = resource("Workflow", resource_name(self.config), spec)
        workflow["metadata"]["generateName"] = workflow["metadata"].pop("name") + "-"
        with self.cluster.explained():
            name = self._api.create_namespaced_custom_object(*self._path("Workflow"), workflow)["metadata"]["name"]
        started = {"workflow": name, "namespace": self.cluster.namespace}
        return started | outcome_of(self.config, self._wait(name)) if wait else started

    def _apply(self) -> Json:
        """Make the cluster's resources those of the config, and return the WorkflowTemplate."""
        template, *schedule = compile_argo(self.config, self.upload)
        with self.cluster.explained():
            for each in (template, *schedule):
                self._create_or_patch(each)
            if not schedule:
                self._remove_schedule()
        return template

    def _create_or_patch(self, wanted: Json) -> None:
        path = self._path(wanted["kind"])
        try:
            self._api.create_namespaced_custom_object(*path, wanted)
        except ApiException as error:
            if error.status != 409:
                raise
            if wanted["kind"] == "CronWorkflow":  # a patch keeps old keys, and an earlier schedule named its template
                wanted["spec"]["workflowSpec"] = wanted["spec"]["workflowSpec"] | {"workflowTemplateRef": None}
            self._api.patch_namespaced_custom_object(*path, wanted["metadata"]["name"], wanted)

    def _remove_schedule(self) -> None:
        name = resource_name(self.config)
        try:
            # A CronWorkflow owns its workflows, and by default Kubernetes would delete a running one with it.
            self._api.delete_namespaced_custom_object(*self._path("CronWorkflow"), name, propagation_policy="Orphan")
            log.info("The config has no schedule, so the CronWorkflow %s was removed.", name)
        except ApiException as error:
            if error.status != 404:
                raise

    def _wait(self, name: str) -> Json:
        def read() -> Json:
            with self.cluster.explained():
                return self._api.get_namespaced_custom_object(*self._path("Workflow"), name, _request_timeout=30)

        log.info("Waiting for the workflow %s. It goes on if you stop waiting.", name)
        shown: set[str] = set()
        while (workflow := retry_transient(read)).get("status", {}).get("phase") not in ENDED:
            for line in (_describe(pod) for pod in _pods(workflow)):
                if line not in shown:
                    log.info("%s", line)
                    shown.add(line)
            time.sleep(SECONDS_BETWEEN_POLLS)
        return workflow

    @property
    def _api(self) -> CustomObjectsApi:
        return CustomObjectsApi(self.cluster.client)

    def _path(self, kind: str) -> tuple[str, str, str, str]:
        return GROUP, VERSION, self.cluster.namespace, f"{kind.lower()}s"


def outcome_of(config: Config, workflow: Json) -> Record:
    """Return the outcome that `finish` gave. Where it never ran, the store or else Argo's messages make one."""
    status = workflow["status"]
    for output in status.get("outputs", {}).get("parameters", []):
        if output["name"] == "outcome":
            return json.loads(output["value"])
    execution = Execution(config, workflow["metadata"]["uid"])
    with suppress(TrimtabError):  # the store may be out of this computer's reach
        if workflow["spec"].get("shutdown") and execution.read("begun"):
            return close_abandoned(execution)
    unfinished = [pod for pod in _pods(workflow) if pod["phase"] != "Succeeded"]
    messages = [_describe(pod) for pod in unfinished]
    if any(pod["displayName"] == "schedule-start-pod" for pod in unfinished):
        # Argo keeps only a pod's last message, which may not be the cause.
        messages.append(f"Check that a node has room for `start`, and can pull {platform_of(config).image}.")
    message = " ".join(filter(None, [status.get("message"), *messages])) or "It was stopped before it began."
    failure = Failure("Argo", message, 143 if workflow["spec"].get("shutdown") else 1)
    return make_outcome(config.name, execution.name, {}, failure)


def _pods(workflow: Json) -> list[Json]:
    nodes = workflow.get("status", {}).get("nodes", {}).values()
    return sorted((node for node in nodes if node["type"] == "Pod"), key=lambda node: node["startedAt"])


def _describe(pod: Json) -> str:
    return f"{pod['displayName']}: {pod['phase']}" + (f" ({pod['message']})" if pod.get("message") else "")
