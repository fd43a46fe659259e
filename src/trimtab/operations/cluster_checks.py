"""The checks of `trimtab doctor` on a cluster. They change nothing there."""

import base64
import os
import re
from collections.abc import Callable
from functools import partial

from kubernetes import client

from trimtab.backends.argo.resources import GROUP, VERSION, resources_for
from trimtab.backends.cluster import PodPlan, platform_of
from trimtab.backends.kube import Cluster, kubeconfig
from trimtab.backends.kubeflow.installation import check_installation
from trimtab.backends.kubeflow.submit import connected
from trimtab.backends.nodes import node_job
from trimtab.config.schema import Config
from trimtab.errors import InputError
from trimtab.runtime.nodes import nodes_of
from trimtab.stages.catalog import stages_of

OLDEST_ARGO, OLDEST_KFP = (3, 7), (2, 15)  # Argo 3.6 has no backoff.cap
# Each is a verb, an API group, a resource and an object's name.
ARGO_RIGHTS = [(verb, GROUP, "workflowtaskresults", "") for verb in ("create", "patch")]
KFP_RIGHTS = [("get", "", "configmaps", "kfp-launcher"), ("get", "", "secrets", "mlpipeline-minio-artifact")]
WORKFLOW_RIGHTS = [("get", GROUP, "workflows", "")]
NODE_RIGHTS = [(verb, "batch", "jobs", "") for verb in ("create", "get", "delete")]
AWS_LOGIN = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}


def cluster_checks(
    config: Config, host: str | None, namespace: str | None, token: str | None
) -> dict[str, Callable[[], str]]:
    """Return the checks by name. Each returns what it found, or raises what is wrong."""

    def through_kubeconfig(check: Callable[[Config, Cluster], str]) -> str:
        if not kubeconfig():
            return "Not checked, since there is no kubeconfig. Set KUBECONFIG."
        cluster = Cluster.connect(namespace)
        with cluster.explained():
            return check(config, cluster)

    checks: dict[str, Callable[[], str]] = {
        "engine": partial(_kubeflow, host, namespace, token) if host else partial(through_kubeconfig, _argo),
        "account": partial(through_kubeconfig, partial(_account, on_kubeflow=bool(host))),
        "secret": partial(through_kubeconfig, _secret),
    }
    if host:
        checks["installation"] = partial(through_kubeconfig, _installation)
    if _stages_on_nodes(config):
        checks["nodes"] = partial(through_kubeconfig, partial(_nodes, on_kubeflow=bool(host)))
    return checks


def _kubeflow(host: str, namespace: str | None, token: str | None) -> str:
    with connected(host, namespace, token) as kfp:
        kfp.list_experiments(page_size=1, namespace=namespace)
        # The SDK's model of this answer leaves out the version.
        health = kfp._healthz_api.healthz_service_get_healthz(_preload_content=False).json()
    return f"Kubeflow Pipelines answers. {_version(health.get('tag_name', ''), OLDEST_KFP)}"


def _installation(config: Config, cluster: Cluster) -> str:
    return check_installation(cluster, platform_of(config).retries)


def _argo(config: Config, cluster: Cluster) -> str:
    custom = client.CustomObjectsApi(cluster.client)
    served = {each.name for each in custom.get_api_resources(GROUP, VERSION).resources}
    if missing := {"workflows", "workflowtemplates", "cronworkflows"} - served:
        raise InputError(f"The cluster lacks {', '.join(sorted(missing))}. Install Argo Workflows.")
    for each in resources_for(config, "{}"):
        each["metadata"] = {"generateName": "trimtab-doctor-"}
        path = GROUP, VERSION, cluster.namespace, f"{each['kind'].lower()}s"
        custom.create_namespaced_custom_object(*path, each, dry_run="All")
    version = _version(_controller_image(cluster).rpartition(":")[2], OLDEST_ARGO)
    return f"The namespace {cluster.namespace} accepts this config's Argo resources. {version}"


def _controller_image(cluster: Cluster) -> str:
    """Return the image of Argo's controller, or nothing if it is out of this user's sight."""
    try:
        pods = client.CoreV1Api(cluster.client).list_pod_for_all_namespaces(label_selector="app=workflow-controller")
    except client.ApiException:
        return ""
    return next((pod.spec.containers[0].image for pod in pods.items), "")


def _version(tag: str, oldest: tuple[int, int]) -> str:
    needed = "trimtab needs {}.{} or later.".format(*oldest)
    if not (match := re.match(r"v?(\d+)\.(\d+)", tag)):
        return f"Its version cannot be seen from here, and {needed}"
    if (int(match[1]), int(match[2])) < oldest:
        raise InputError(f"The engine's version is {tag}, and {needed} Upgrade it.")
    return f"Its version is {tag}."


def _account(config: Config, cluster: Cluster, on_kubeflow: bool) -> str:
    platform, namespace = platform_of(config), cluster.namespace
    name = platform.service_account
    if on_kubeflow and "service_account" not in platform.model_fields_set:
        return "The pods run as KFP's own runner."
    if not client.CoreV1Api(cluster.client).list_namespaced_service_account(namespace, **_named(name)).items:
        raise InputError(f"There is no service account {name} in {namespace}. Apply infra/base there.")
    _require_rights(cluster, name, ARGO_RIGHTS + (KFP_RIGHTS if on_kubeflow else []), "infra/base")
    found = f"The service account {name} has the rights that the engine needs."
    if _lacking(cluster, name, WORKFLOW_RIGHTS):
        found += " A terminated run is closed late until you apply infra/base again."
    if on_kubeflow and _lacking(cluster, name, NODE_RIGHTS):
        found += " platform.pending_timeout is not enforced until you apply infra/nodes."
    return found


def _stages_on_nodes(config: Config) -> list[str]:
    return [stage for stage in stages_of(config) if config.platform and nodes_of(stage, config.platform) > 1]


def _nodes(config: Config, cluster: Cluster, on_kubeflow: bool) -> str:
    platform = platform_of(config)
    if on_kubeflow and "service_account" not in platform.model_fields_set:
        raise InputError("Several nodes need an account with the role of infra/nodes. Set platform.service_account.")
    _require_rights(cluster, platform.service_account, NODE_RIGHTS, "infra/nodes")
    for stage in _stages_on_nodes(config):
        job = node_job(PodPlan.of(platform, stage), platform) | {"metadata": {"generateName": "trimtab-doctor-"}}
        client.BatchV1Api(cluster.client).create_namespaced_job(cluster.namespace, job, dry_run="All")
    return f"The service account {platform.service_account} may start the other nodes, and their Job is accepted."


def _require_rights(cluster: Cluster, account: str, rights: list[tuple[str, str, str, str]], roles: str) -> None:
    if right := _lacking(cluster, account, rights):
        raise InputError(f"The service account {account} may not {right}. Give it the roles of {roles}.")


def _lacking(cluster: Cluster, account: str, rights: list[tuple[str, str, str, str]]) -> str | None:
    """Return the first of these rights that the service account does not have."""
    namespace, authorization = cluster.namespace, client.AuthorizationV1Api(cluster.client)
    user = {
        "user": f"system:serviceaccount:{namespace}:{account}",
        "groups": ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{namespace}"],
    }
    for verb, group, resource, name in rights:
        asked = {"namespace": namespace, "verb": verb, "group": group, "resource": resource, "name": name}
        review = {"metadata": {"namespace": namespace}, "spec": user | {"resourceAttributes": asked}}
        if not authorization.create_namespaced_local_subject_access_review(namespace, review).status.allowed:
            return f"{verb} {resource}"
    return None


def _secret(config: Config, cluster: Cluster) -> str:
    platform = platform_of(config)
    if not (name := platform.secret):
        if config.key_variables:
            raise InputError(f"A scorer's key_env names {config.key_variables[0]}. Set platform.secret, with that key.")
        return "platform.secret is not set, so the pods need an AWS identity of their own."
    if not (found := client.CoreV1Api(cluster.client).list_namespaced_secret(cluster.namespace, **_named(name)).items):
        raise InputError(f"There is no Secret {name} in {cluster.namespace}. See infra/base/secret.template.yaml.")
    values = {key: base64.b64decode(value or "") for key, value in (found[0].data or {}).items()}
    if bad := [key for key, value in values.items() if value != value.strip()]:
        raise InputError(f"In the Secret {name}, {', '.join(bad)} starts or ends with a space or newline. Remove that.")
    keys = {key for key, value in values.items() if value}
    needed = AWS_LOGIN if AWS_LOGIN & values.keys() else set()
    if os.environ.get("AWS_ENDPOINT_URL"):  # a store other than Amazon's gives pods no identity
        needed = AWS_LOGIN | {"AWS_ENDPOINT_URL"}
    if missing := {*needed, *config.key_variables} - keys - (platform.env or {}).keys():
        raise InputError(f"The Secret {name} has no value for {', '.join(sorted(missing))}. Add it.")
    return f"The Secret {name} has {', '.join(sorted(keys)) or 'no keys'}."


def _named(name: str) -> dict[str, str]:
    return {"field_selector": f"metadata.name={name}"}
