"""The parts of a Kubernetes pod that an Argo step and a stage's other nodes have in common."""

from trimtab.backends.cluster import SCRATCH, USER, PodPlan
from trimtab.backends.graph import Json
from trimtab.config.platform import Platform

POD_SECURITY = {
    "runAsNonRoot": True,
    "runAsUser": USER,
    "runAsGroup": USER,
    "fsGroup": USER,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def volumes(pod: PodPlan) -> list[Json]:
    return [
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": pod.shared_memory}},
        {"name": "scratch", "emptyDir": {}},
    ]


def container(pod: PodPlan, platform: Platform, command: list[str]) -> Json:
    memory = {"memory": pod.memory} if pod.memory else {}
    requests = memory | ({"cpu": pod.cpu} if pod.cpu else {}) | ({"ephemeral-storage": pod.disk} if pod.disk else {})
    limits = memory | ({platform.gpu_resource: str(pod.gpus)} if pod.gpus else {})
    return {
        "image": pod.image,
        "command": command,
        "resources": {"requests": requests, "limits": limits},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}, {"name": "scratch", "mountPath": SCRATCH}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
