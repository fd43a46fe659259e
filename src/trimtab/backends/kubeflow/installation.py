"""The settings that a run needs in KFP's own installation. A pipeline cannot set them."""

from typing import Any

import yaml
from kubernetes import client

from trimtab.backends.kube import Cluster
from trimtab.errors import InputError

NON_ROOT = "defaultSecurityContextRunAsNonRoot"


def check_installation(cluster: Cluster, retries: int) -> str:
    core = client.CoreV1Api(cluster.client)
    try:
        found = core.list_config_map_for_all_namespaces(field_selector="metadata.name=pipeline-install-config").items
        if len(found) != 1:
            return f"Not checked, since this cluster has {len(found)} installations of KFP."
        home, settings = found[0].metadata.namespace, found[0].data or {}
        controller = core.read_namespaced_config_map("workflow-controller-configmap", home).data or {}
        labels = core.read_namespace(cluster.namespace).metadata.labels or {}
    except client.ApiException as error:
        if error.status not in (403, 404):
            raise
        return "Not checked, since KFP's settings cannot be read from here. Compare them with infra/kubeflow."

    faults = []
    if labels.get("pod-security.kubernetes.io/enforce") == "restricted" and settings.get(NON_ROOT) != "true":
        faults.append(f'The namespace {cluster.namespace} forbids KFP\'s own pods until {NON_ROOT} is "true".')
    if retries and _retry_policy(controller) != "Always":
        faults.append("A deleted pod is not sure to be retried until the retryPolicy of workflowDefaults is Always.")
    if faults:
        raise InputError(f"{' '.join(faults)} Add infra/kubeflow to KFP's installation in {home}.")
    return f"KFP's installation in {home} has the security context and the retry policy that a run needs."


def _retry_policy(controller: dict[str, str]) -> str | None:
    found: Any = yaml.safe_load(controller.get("workflowDefaults", ""))
    for key in ("spec", "templateDefaults", "retryStrategy", "retryPolicy"):
        found = (found or {}).get(key)
    return found
