"""What Kubeflow Pipelines and Argo share: a config that can work on a cluster, and each step's pod."""

import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trimtab.backends.graph import Json
from trimtab.backends.upload import uploaded
from trimtab.config.locations import Kind
from trimtab.config.platform import PENDING_TIMEOUT, TIMEOUT, Platform, Pod
from trimtab.config.schema import Config
from trimtab.distributed.launch import SECONDS_TO_STOP
from trimtab.errors import InputError
from trimtab.redaction import SECRETS, without_login
from trimtab.runtime.nodes import nodes_of
from trimtab.runtime.parameter import as_parameter, overridden
from trimtab.stages.catalog import gpus_of
from trimtab.store.artifacts import Artifact
from trimtab.store.hashing import digest

log = logging.getLogger(__name__)

USER = 10001  # the image's
SCRATCH = "/tmp"  # all that a step writes lies below it, the model cache too
MAX_PARAMETER = 100_000  # Linux allows 128 kB in one argument
SECONDS_JOB_IS_KEPT = 60  # Kubernetes then deletes an ended Job, in case its pod was killed before it could
_ADDRESSES = ("AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "MLFLOW_S3_ENDPOINT_URL", "OPENAI_BASE_URL")
SECRET_KEYS = (*SECRETS, *_ADDRESSES, "MLFLOW_TRACKING_USERNAME")

POD_SECURITY = {
    "runAsNonRoot": True,
    "runAsUser": USER,
    "runAsGroup": USER,
    "fsGroup": USER,
    "seccompProfile": {"type": "RuntimeDefault"},
}


@dataclass(frozen=True)
class PodPlan:
    image: str
    gpus: int
    nodes: int = 1
    cpu: str | None = None
    memory: str | None = None
    shared_memory: str = "2Gi"
    disk: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    pending_timeout: int = PENDING_TIMEOUT
    timeout: int = TIMEOUT
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[dict[str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, platform: Platform, step: str) -> "PodPlan":
        own = platform.stages.get(step, Pod())
        gpus = gpus_of(step, platform)
        shared: dict[str, Any] = platform.model_dump(include=set(Pod.model_fields), exclude_none=True)
        if platform.gpus and not gpus:  # these lead to GPU nodes, which a step without one must not wake
            shared |= {"node_selector": {}, "tolerations": []}
        shared.update(own.model_dump(exclude_none=True), gpus=gpus, env=(platform.env or {}) | (own.env or {}))
        shared.pop("gpu_memory", None)  # only the memory estimate reads it
        shared["nodes"] = nodes_of(step, platform)
        return cls(**shared)

    @property
    def demands(self) -> tuple[object, ...]:
        """All that decides whether a node can take the pod."""
        return self.gpus, self.cpu, self.memory, self.disk, self.node_selector, self.tolerations


def trials_for(pods: dict[str, PodPlan]) -> dict[str, dict[str, PodPlan]]:
    """Return each step's trials by name. A step needs one only for what no earlier step has asked for.

    New demands are tried with a known image, so that the name of the trial that fails tells the cause.
    """
    trials: dict[str, dict[str, PodPlan]] = {}
    known_image = next(iter(pods.values())).image
    demands, images = [], {known_image}
    for step, pod in pods.items():
        trials[step] = {}
        if pod.demands not in demands:
            trials[step][f"schedule-{step}"] = replace(pod, image=known_image)
        if pod.image not in images:
            trials[step][f"pull-{step}"] = pod
        demands.append(pod.demands)
        images.add(pod.image)
    return trials


def escaped_env(env: dict[str, str]) -> list[dict[str, str]]:
    """Return a container's `env`. The kubelet would replace $(NAME) in a value, and $$ is its escape."""
    return [{"name": name, "value": value.replace("$", "$$")} for name, value in env.items()]


def overrides_argument(config: Config, overrides: dict[str, Any]) -> dict[str, str]:
    """Return one run's arguments. Bad overrides are refused here, and not in a pod."""
    arguments = {"overrides": as_parameter(overrides)} if overrides else {}
    overridden(config, arguments.get("overrides", ""))
    return arguments


def platform_of(config: Config) -> Platform:
    if not config.platform:
        raise InputError("To run on a cluster, the config needs a platform section: platform: {image: IMAGE}.")
    return config.platform


def resource_name(config: Config) -> str:
    """A Kubernetes name, short enough for a CronWorkflow, and different for different configs' names."""
    plain = re.sub(r"[^a-z0-9]+", "-", config.name.lower())[:40].strip("-")
    return plain if plain == config.name else f"{plain or 'trimtab'}-{digest(config.name)[:6]}"


def cluster_parameter(config: Config, upload: bool) -> str:
    """The config as pods get it. With `upload`, its local files are copied into the store first."""
    faults, local = [], []

    def note_local(kind: Kind, source: str) -> str:
        if source.startswith("/"):
            local.append(source)
        return source

    values = config.written(note_local)
    if not config.store.startswith("s3://"):
        faults.append("store is a local folder, and pods share no disk. Set store: s3://BUCKET/PREFIX.")
    if not config.tracking_uri.startswith(("http://", "https://")):
        faults.append("tracking_uri is not an MLflow server, which pods need. Set tracking_uri: http://HOST:PORT.")
    for source in () if upload else dict.fromkeys(local):
        faults.append(f"{source} is a local path, which pods cannot read. Use an s3:// URI, or pass --upload.")
    for source in dict.fromkeys(local):
        if Path(source).is_dir() and (artifact := Artifact.at(source)) and artifact.manifest.stage == "normalize":
            faults.append(f"{source} cannot be uploaded without its scorer. Make it again with an s3:// store.")
    if faults:
        raise InputError("\n".join(faults))
    if local:
        values = uploaded(config)

    if config.tracking_uri != without_login(config.tracking_uri):
        log.warning("The login in tracking_uri is left out. Pods get theirs from platform.secret.")
        values["tracking_uri"] = without_login(config.tracking_uri)
    if (webhook := platform_of(config).webhook) and webhook != without_login(webhook):
        log.warning("platform.webhook holds a secret, so it is left out. Put it in platform.secret as TRIMTAB_WEBHOOK.")
        del values["platform"]["webhook"]
    if len(parameter := as_parameter(values)) > MAX_PARAMETER:
        raise InputError(f"The config is past {MAX_PARAMETER:,} characters, the limit on a cluster. Shorten it.")
    return parameter


def volumes(pod: PodPlan) -> list[Json]:
    return [
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": pod.shared_memory}},
        {"name": "scratch", "emptyDir": {}},
    ]


def job(pod: PodPlan, platform: Platform, main: Json, labels: dict[str, str], **settings: Any) -> Json:
    """Return a Job for a step's pod to create, less what only that pod knows: its name, owner and service account."""
    spec = {
        "containers": [main | {"name": "main"}],
        "volumes": volumes(pod),
        "nodeSelector": pod.node_selector,
        "tolerations": pod.tolerations,
        "imagePullSecrets": [{"name": secret} for secret in platform.image_pull_secrets],
        "securityContext": POD_SECURITY,
        "automountServiceAccountToken": False,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": SECONDS_TO_STOP,
    }
    template = {"metadata": {"labels": labels}, "spec": spec}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "spec": settings | {"backoffLimit": 0, "ttlSecondsAfterFinished": SECONDS_JOB_IS_KEPT, "template": template},
    }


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
