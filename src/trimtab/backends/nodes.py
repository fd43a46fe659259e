"""The Indexed Job of a training stage's other nodes. The step's own pod is node 0, and creates it when it runs."""

import json

from trimtab.backends.cluster import SCRATCH, PodPlan, container, escaped_env, job
from trimtab.backends.graph import Json
from trimtab.config.platform import Platform
from trimtab.runtime import pod_environment

NODE_LABEL = {"trimtab/node": "true"}  # on every node's pod, for the network policy of infra/nodes
READY_FILE = f"{SCRATCH}/ready"


def node_environment(pod: PodPlan, platform: Platform) -> list[dict[str, str]]:
    """Return the `env` that hands the Job to node 0."""
    return escaped_env({pod_environment.NODE_JOB: json.dumps(node_job(pod, platform))})


def node_job(pod: PodPlan, platform: Platform) -> Json:
    """A new pod could not join ranks that have begun, so the Job retries none. Node 0 restarts them all."""
    node = container(pod, platform, ["trimtab", "step", "node", "--ready", READY_FILE]) | {
        "env": escaped_env(pod.env | pod_environment.describing(pod.image, pod.gpus)),
        "envFrom": [{"secretRef": {"name": platform.secret}}] if platform.secret else [],
        "startupProbe": {
            "exec": {"command": ["test", "-e", READY_FILE]},
            "periodSeconds": 2,
            "timeoutSeconds": 10,
            "failureThreshold": pod.pending_timeout,
        },
    }
    others = {"completionMode": "Indexed", "completions": pod.nodes - 1, "parallelism": pod.nodes - 1}
    return job(pod, platform, node, NODE_LABEL, activeDeadlineSeconds=pod.timeout, **others)
