"""The Indexed Job of a training stage's other nodes. The step's own pod is node 0, and creates it when it runs."""

import json

from trimtab.backends.cluster import POD_SECURITY, SCRATCH, PodPlan, container, escaped_env, volumes
from trimtab.backends.graph import Json
from trimtab.config.platform import Platform
from trimtab.distributed.launch import SECONDS_TO_STOP
from trimtab.runtime import pod_environment

NODE_LABEL = {"trimtab/node": "true"}  # on every node's pod, for the network policy of infra/nodes
READY_FILE = f"{SCRATCH}/ready"
SECONDS_KEPT = 60  # Kubernetes then deletes an ended Job, in case node 0 was killed before it could


def node_environment(pod: PodPlan, platform: Platform) -> list[dict[str, str]]:
    """Return the `env` that hands the Job to node 0."""
    return escaped_env({pod_environment.NODE_JOB: json.dumps(node_job(pod, platform))})


def node_job(pod: PodPlan, platform: Platform) -> Json:
    """Return the Job, less what only node 0 knows: its name, its owner, its service account and its argument."""
    node = container(pod, platform, ["trimtab", "step", "node", "--ready", READY_FILE]) | {
        "name": "main",
        "env": escaped_env(pod.env | pod_environment.describing(pod.image, pod.gpus)),
        "envFrom": [{"secretRef": {"name": platform.secret}}] if platform.secret else [],
        "startupProbe": {
            "exec": {"command": ["test", "-e", READY_FILE]},
            "periodSeconds": 2,
            "timeoutSeconds": 10,
            "failureThreshold": pod.pending_timeout,
        },
    }
    spec = {
        "containers": [node],
        "volumes": volumes(pod),
        "nodeSelector": pod.node_selector,
        "tolerations": pod.tolerations,
        "imagePullSecrets": [{"name": secret} for secret in platform.image_pull_secrets],
        "securityContext": POD_SECURITY,
        "automountServiceAccountToken": False,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": SECONDS_TO_STOP,
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "spec": {
            "completionMode": "Indexed",
            "completions": pod.nodes - 1,
            "parallelism": pod.nodes - 1,
            "backoffLimit": 0,  # a new pod could not join ranks that have begun, so node 0 restarts them all
            "activeDeadlineSeconds": pod.timeout,
            "ttlSecondsAfterFinished": SECONDS_KEPT,
            "template": {"metadata": {"labels": NODE_LABEL}, "spec": spec},
        },
    }
