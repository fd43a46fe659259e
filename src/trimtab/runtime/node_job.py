"""Create, watch and delete the Job of a stage's other nodes, from inside the pod that is node 0."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from trimtab.distributed.launch import SECONDS_TO_STOP
from trimtab.errors import InputError, TransientError, TrimtabError
from trimtab.redaction import redacted
from trimtab.runtime import pod_environment
from trimtab.runtime.faults import retry_transient

REQUEST_SECONDS = 30


class NodeJob:
    """Its name is the same for every attempt at a stage, so that a retry removes what a killed pod left behind."""

    def __init__(self, api: client.BatchV1Api, name: str) -> None:
        self.api, self.name, self.pod = api, name, pod_environment.own_pod()
        self.namespace = self.pod["metadata.namespace"]
        self.failed_at: float | None = None
        self.has_succeeded = False

    @classmethod
    def in_cluster(cls, name: str) -> Self:
        if pod_environment.NODE_JOB not in os.environ:
            raise InputError("platform.nodes works only in a pipeline from `trimtab compile` or `submit`. Set it to 1.")
        try:
            config.load_incluster_config()
        except config.ConfigException as error:
            raise InputError(f"Several nodes need the service account's token in the pod: {error}") from None
        return cls(client.BatchV1Api(), name)

    @contextmanager
    def running(self, folder: str) -> Iterator[None]:
        """Run the Job on the task in `folder`. This pod owns it, so it never outlives this pod."""
        job = json.loads(os.environ[pod_environment.NODE_JOB])
        owner = {"apiVersion": "v1", "kind": "Pod", "name": self.pod["metadata.name"], "uid": self.pod["metadata.uid"]}
        job["metadata"] = {"name": self.name, "ownerReferences": [owner]}
        spec = job["spec"]["template"]["spec"]
        spec["serviceAccountName"] = self.pod["spec.serviceAccountName"]
        spec["containers"][0]["args"] = [folder.replace("$", "$$")]  # the kubelet would replace $(NAME)

        def replace() -> None:
            self._delete()
            with _explained():
                self.api.create_namespaced_job(self.namespace, job, _request_timeout=REQUEST_SECONDS)

        try:
            retry_transient(replace)
            self.failed_at, self.has_succeeded = None, False
            yield
        finally:
            with suppress(TrimtabError):  # the other nodes end by themselves once this one is gone
                self._delete()

    def status(self) -> client.V1JobStatus:
        """Return the Job's status. One that someone deleted counts as failed."""
        with _explained():
            try:
                return self.api.read_namespaced_job(self.name, self.namespace, _request_timeout=REQUEST_SECONDS).status
            except client.ApiException as error:
                if error.status != 404:
                    raise
        return client.V1JobStatus(failed=1, terminating=1)

    def is_lost(self) -> bool:
        """Return whether a node has failed, and the others have ended or had their time to store a checkpoint."""
        try:
            status = self.status()
        except TrimtabError:  # training needs no API server
            return False
        self.has_succeeded |= bool(status.succeeded)  # it may then be deleted while rank 0 still publishes
        if self.has_succeeded or not status.failed:
            return False
        self.failed_at = self.failed_at or time.monotonic()
        return not (status.active or status.terminating) or time.monotonic() - self.failed_at > SECONDS_TO_STOP

    def _delete(self) -> None:
        with _explained():
            try:  # by default, a Job's pods would be left running
                options = {"propagation_policy": "Background", "_request_timeout": REQUEST_SECONDS}
                self.api.delete_namespaced_job(self.name, self.namespace, **options)
            except client.ApiException as error:
                if error.status != 404:
                    raise


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except client.ApiException as error:
        if 400 <= (error.status or 500) < 500 and error.status not in (409, 429):
            raise InputError(
                f"Kubernetes refused the Job of the other nodes with {error.status}: "
                f"{redacted(str(error.body)).strip()[:400]} Apply infra/nodes, and run `trimtab doctor`."
            ) from None
        raise TransientError(f"Kubernetes failed with {error.status}. Try again later.") from None
    except HTTPError as error:
        raise TransientError(f"Kubernetes did not answer ({type(error).__name__}). Try again later.") from None
