"""Ask Kubernetes whether a run's Argo workflow is over. Kubeflow Pipelines runs on Argo too."""

import logging
import os
from pathlib import Path
from typing import NamedTuple, Self

from trimtab.runtime import pod_environment
from trimtab.store.hashing import digest

log = logging.getLogger(__name__)

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
ENDED = ("Succeeded", "Failed", "Error")
REQUEST_SECONDS = 10


class Workflow(NamedTuple):
    cluster: str  # a digest of its certificate authority, which is the same from inside and from outside
    namespace: str
    name: str

    @classmethod
    def own(cls) -> Self | None:
        """Return the workflow that this process is a step of."""
        if not (name := os.environ.get(pod_environment.WORKFLOW)) or not ACCOUNT.is_dir():
            return None
        return cls(cluster_of(ACCOUNT / "ca.crt"), (ACCOUNT / "namespace").read_text(), name)

    def is_over(self) -> bool:
        """True if it has ended, is being terminated, or was deleted. False if that cannot be known from here."""
        from kubernetes import client, config

        try:
            settings = client.Configuration()
            if Workflow.own():
                config.load_incluster_config(settings)
            else:
                config.load_kube_config(os.environ.get("KUBECONFIG"), client_configuration=settings)
            if cluster_of(Path(settings.ssl_ca_cert)) != self.cluster:  # another cluster would say that it is gone
                return False
            found = client.CustomObjectsApi(client.ApiClient(settings)).get_namespaced_custom_object(
                "argoproj.io", "v1alpha1", self.namespace, "workflows", self.name, _request_timeout=REQUEST_SECONDS
            )
        except Exception as error:  # with no kubeconfig, no right or no answer, the run's own time limits decide
            log.debug("The workflow %s cannot be read: %r", self.name, error)
            return isinstance(error, client.ApiException) and error.status == 404
        return found.get("status", {}).get("phase") in ENDED or found["spec"].get("shutdown") == "Terminate"


def cluster_of(authority: Path) -> str:
    return digest(authority.read_text().strip())[:16]
