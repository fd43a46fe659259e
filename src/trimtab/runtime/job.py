"""Create, watch and delete a Kubernetes Job from inside a pod."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from trimtab.errors import InputError, TransientError, TrimtabError
from trimtab.redaction import redacted
from trimtab.runtime import pod_environment
from trimtab.runtime.faults import retry_transient

REQUEST_SECONDS = 30


class Job:
    """Its name is the same for every attempt at a step, so that a retry removes what a killed pod left behind."""

    def __init__(self, api: client.BatchV1Api, name: str) -> None:
        self.api, self.name, self.pod = api, name, pod_environment.own_pod()
        self.namespace = self.pod["metadata.namespace"]

    @classmethod
    def in_cluster(cls, name: str) -> Self:
        try:
            config.load_incluster_config()
        except config.ConfigException as error:
            raise InputError(f"A pod needs its service account's token to start a Job: {error}") from None
        return cls(client.BatchV1Api(), name)

    @contextmanager
    def created(self, job: dict[str, Any]) -> Iterator[None]:
        """This pod owns the Job, so it never outlives this pod."""
        owner = {"apiVersion": "v1", "kind": "Pod", "name": self.pod["metadata.name"], "uid": self.pod["metadata.uid"]}
        job["metadata"] = {"name": self.name, "ownerReferences": [owner]}
        job["spec"]["template"]["spec"]["serviceAccountName"] = self.pod["spec.serviceAccountName"]

        def replace() -> None:
            self._delete()
            with _explained():
                self.api.create_namespaced_job(self.namespace, job, _request_timeout=REQUEST_SECONDS)

        try:
            retry_transient(replace)
            yield
        finally:
            with suppress(TrimtabError):  # it also ends by itself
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
                f"Kubernetes refused a Job with {error.status}: "
                f"{redacted(str(error.body)).strip()[:400]} Apply infra/nodes, and run `trimtab doctor`."
            ) from None
        raise TransientError(f"Kubernetes failed with {error.status}. Try again later.") from None
    except HTTPError as error:
        raise TransientError(f"Kubernetes did not answer ({type(error).__name__}). Try again later.") from None
