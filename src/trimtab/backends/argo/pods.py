"""The Argo template of a step's pod."""

import json

from trimtab.backends.cluster import SCRATCH, PodPlan, container, escaped_env, volumes
from trimtab.backends.graph import Graph, Json, command_line, parameters
from trimtab.backends.nodes import NODE_LABEL, node_environment
from trimtab.config.platform import Platform
from trimtab.distributed.launch import SECONDS_TO_STOP
from trimtab.runtime import pod_environment

OUTPUTS = f"{SCRATCH}/outputs"
WORKFLOW_OUTPUTS = ("verdict", "outcome")
# A lost pod (Error, or -1), a transient error, SIGKILL and SIGTERM. Bad input and too little memory would fail again.
RETRY_WHEN = (
    "not (lastRetry.message contains 'OOMKilled') "
    "&& (lastRetry.status == 'Error' || asInt(lastRetry.exitCode) in [-1, 75, 137, 143])"
)


def step_template(graph: Graph, task: Json, pod: PodPlan, platform: Platform, env: dict[str, str]) -> Json:
    """Return a step's template, less its inputs. The values of `env` may hold Argo's variables."""
    component = graph.component(task)
    # The kubelet would replace $(NAME) in an argument with that variable, which may be a secret. $$ is its escape.
    inputs = {name: "{{=sprig.replace('$', '$$', inputs.parameters." + name + ")}}" for name in parameters(component)}
    program, *words = command_line(graph.container(component), inputs, OUTPUTS)
    outputs = [
        {"name": name, "valueFrom": {"path": f"{OUTPUTS}/{name}"}}
        | ({"globalName": name} if name in WORKFLOW_OUTPUTS else {})
        for name in parameters(component, "output")
    ]
    template = bare_template(task["componentRef"]["name"], pod, platform, [program])
    template["container"] |= {
        "args": words,
        "env": escaped_env(pod.env | pod_environment.describing(pod.image, pod.gpus) | env),
        "envFrom": [{"secretRef": {"name": platform.secret}}] if platform.secret else [],
    }
    if pod.nodes > 1:
        template["metadata"] = {"labels": NODE_LABEL}
        template["container"]["env"] += node_environment(pod, platform)
    fields = pod_environment.WORKFLOW_FIELD | (pod_environment.POD_FIELDS if pod.nodes > 1 else {})
    template["container"]["env"] += [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()
    ]
    return template | {
        "outputs": {"parameters": outputs},
        "activeDeadlineSeconds": pod.timeout,
        "podSpecPatch": json.dumps({"terminationGracePeriodSeconds": SECONDS_TO_STOP}),
        "retryStrategy": {
            "limit": str(platform.retries),
            "retryPolicy": "Always",
            "expression": RETRY_WHEN,
            "backoff": {"duration": "30s", "factor": 2, "cap": "10m"},
        },
    }


def bare_template(name: str, pod: PodPlan, platform: Platform, command: list[str]) -> Json:
    """Return a template with all that the scheduler and the admission checks look at."""
    return {
        "name": name,
        "nodeSelector": pod.node_selector,
        "tolerations": pod.tolerations,
        "volumes": volumes(pod),
        "container": container(pod, platform, command),
    }
