"""The environment variables through which a compiled pipeline tells a step about its pod."""

import os

IMAGE = "TRIMTAB_IMAGE"
GPUS = "TRIMTAB_GPUS"  # how many the pod was given
MUTEX = "TRIMTAB_MUTEX"  # the Argo mutex that its workflow holds
WORKFLOW = "TRIMTAB_WORKFLOW"  # its name, from the pod's field below
WORKFLOW_FIELD = {WORKFLOW: "metadata.labels['workflows.argoproj.io/workflow']"}
TRIALS = "TRIMTAB_TRIALS"  # under KFP, the Jobs with which `start` tries the later steps' pods, as JSON by name
FAILURES = "TRIMTAB_FAILURES"  # Argo's `workflow.failures` in base64, for the exit handler
NODE_JOB = "TRIMTAB_NODE_JOB"  # for a stage on several nodes, the Job of the other nodes as JSON

# The fields of a pod that creates Jobs.
POD_FIELDS = {
    "TRIMTAB_POD_NAME": "metadata.name",
    "TRIMTAB_POD_UID": "metadata.uid",
    "TRIMTAB_POD_NAMESPACE": "metadata.namespace",
    "TRIMTAB_POD_ACCOUNT": "spec.serviceAccountName",
    "TRIMTAB_POD_IP": "status.podIP",
}

_PREFIX = "TRIMTAB_"
_AWS_LOGIN = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def describing(image: str, gpus: int) -> dict[str, str]:
    return {IMAGE: image} | ({GPUS: str(gpus)} if gpus else {})


def own_pod() -> dict[str, str]:
    """Return this pod's fields by their paths."""
    return {path: os.environ[name] for name, path in POD_FIELDS.items()}


def hidden_from_launcher(name: str) -> str:
    """Return the name to give a variable under KFP, whose launcher shares the container and also reads AWS_*."""
    return _PREFIX + name if name.startswith("AWS_") else name


def reveal_hidden() -> None:
    """Give those variables their own names again, in this process."""
    hidden = {
        name.removeprefix(_PREFIX): value for name, value in os.environ.items() if name.startswith("TRIMTAB_AWS_")
    }
    if "AWS_ACCESS_KEY_ID" in hidden:  # the launcher's session token does not go with our key
        for name in _AWS_LOGIN:
            os.environ.pop(name, None)
    os.environ.update(hidden)
