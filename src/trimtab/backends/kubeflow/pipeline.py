"""The pipeline for Kubeflow Pipelines: the IR with this config's image, resources and Secret filled in."""

from typing import Any

from trimtab.backends.cluster import (
    SCRATCH,
    SECRET_KEYS,
    PodPlan,
    cluster_parameter,
    escaped_env,
    platform_of,
    resource_name,
)
from trimtab.backends.graph import Graph, Json, parameters
from trimtab.backends.kubeflow.trials import trial_environment
from trimtab.backends.nodes import NODE_LABEL, node_environment
from trimtab.config.platform import LONGEST_BACKOFF, Platform
from trimtab.config.schema import Config
from trimtab.runtime.pod_environment import POD_FIELDS, TRIALS, WORKFLOW_FIELD, describing, hidden_from_launcher
from trimtab.stages.catalog import stages_of


def compile_kfp(config: Config, upload: bool = False, until: str = "") -> list[Json]:
    """Two YAML documents: the pipeline, and its pods' Kubernetes settings."""
    platform, graph, executors = platform_of(config), Graph.of(config, until), {}
    graph.ir["pipelineInfo"]["name"] = resource_name(config)
    parameters(graph.ir["root"])["config"] |= {"defaultValue": cluster_parameter(config, upload), "isOptional": True}
    trials = trial_environment(platform, list(stages_of(config, until)))
    for _, name, task in graph.containers():
        pod, component = PodPlan.of(platform, name), graph.component(task)
        env = {hidden_from_launcher(key): value for key, value in pod.env.items()} | describing(pod.image, pod.gpus)
        env |= trials if name == "start" else {}
        variables = escaped_env(env) + (node_environment(pod, platform) if pod.nodes > 1 else [])
        graph.container(component).update(image=pod.image, env=variables, resources=_resources(pod, platform))
        task["retryPolicy"] = {
            "maxRetryCount": platform.retries,
            "backoffDuration": "30s",
            "backoffFactor": 2.0,
            # It counts from the first attempt, and is also a retry's deadline. The default is an hour.
            "backoffMaxDuration": f"{(platform.retries + 1) * (pod.timeout + LONGEST_BACKOFF)}s",
        }
        fields = WORKFLOW_FIELD | (POD_FIELDS if pod.nodes > 1 or TRIALS in env else {})
        executors[component["executorLabel"]] = _kubernetes(pod, platform, config.key_variables, fields)
    return [graph.ir, {"platforms": {"kubernetes": {"deploymentSpec": {"executors": executors}}}}]


def _resources(pod: PodPlan, platform: Platform) -> Json:
    gpus = {"resourceType": platform.gpu_resource, "resourceCount": str(pod.gpus)}
    return _given(
        resourceCpuRequest=pod.cpu,
        resourceMemoryRequest=pod.memory,
        resourceMemoryLimit=pod.memory,
        accelerator=pod.gpus and gpus | {"type": platform.gpu_resource, "count": str(pod.gpus)},
    )


def _kubernetes(pod: PodPlan, platform: Platform, key_variables: list[str], fields: dict[str, str]) -> Json:
    """Only fields that KFP 2.15 has, since it refuses all others. It has no way to request ephemeral storage."""
    names = dict.fromkeys([*SECRET_KEYS, *key_variables])  # KFP takes a Secret key by key, where Argo takes it whole
    keys = [{"secretKey": name, "envVar": hidden_from_launcher(name)} for name in names]
    shm = {"volumeName": "shm", "mountPath": "/dev/shm", "medium": "Memory", "sizeLimit": pod.shared_memory}
    scratch = {"volumeName": "scratch", "mountPath": SCRATCH}
    claim = {"accessModes": ["ReadWriteOnce"], "size": pod.disk, "defaultStorageClass": True}
    return _given(
        activeDeadlineSeconds=str(pod.timeout),
        emptyDirMounts=[shm] if pod.disk else [shm, scratch],
        genericEphemeralVolume=pod.disk and [scratch | claim],
        nodeSelector=pod.node_selector and {"labels": pod.node_selector},
        podMetadata=pod.nodes > 1 and {"labels": NODE_LABEL},
        fieldPathAsEnv=[{"name": name, "fieldPath": path} for name, path in fields.items()],
        tolerations=pod.tolerations,
        imagePullSecret=[_secret(name) for name in platform.image_pull_secrets],
        secretAsEnv=platform.secret and [_secret(platform.secret) | {"keyToEnv": keys, "optional": True}],
    )


def _secret(name: str) -> Json:
    return {"secretName": name, "secretNameParameter": {"runtimeValue": {"constant": name}}}


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}
