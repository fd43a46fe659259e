"""Translate the compiled pipeline into an Argo WorkflowTemplate, and a schedule into a CronWorkflow."""

from trimtab.backends.cluster import SCRATCH, USER, PodPlan, cluster_parameter, platform_of, resource_name
from trimtab.backends.graph import (
    AFTER_ALL,
    RUN_ID,
    Graph,
    Json,
    command_line,
    condition,
    defaults,
    in_order,
    is_exit_handler,
    parameters,
    unknown,
)
from trimtab.config.platform import Platform
from trimtab.config.schema import Config

OUTPUTS = f"{SCRATCH}/outputs"
# A lost pod, a transient error, SIGKILL and SIGTERM. Bad input (2) would fail again.
RETRY_WHEN = "lastRetry.status == 'Error' || asInt(lastRetry.exitCode) in [75, 137, 143]"
KNOWN_IN_TASKS = {"cachingOptions", "componentRef", "dependentTasks", "inputs", "taskInfo", "triggerPolicy"}


def compile_argo(config: Config, upload: bool = False) -> list[Json]:
    platform, name = platform_of(config), resource_name(config)
    graph = Graph.of(config)
    arguments = {"config": cluster_parameter(config, upload), **defaults(graph.ir["root"])}
    spec = {
        "entrypoint": "pipeline",
        "onExit": "on-exit",
        "arguments": _arguments(arguments),
        "serviceAccountName": platform.service_account,
        "imagePullSecrets": [{"name": secret} for secret in platform.image_pull_secrets],
        "synchronization": {"mutexes": [{"name": name}]},  # Forbid, below, does not hold back a manual run
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "fsGroup": USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "templates": templates(graph, platform),
    }
    resources = [_resource("WorkflowTemplate", name, spec)]
    if platform.schedule:
        schedule = {
            "schedules": [platform.schedule],
            "timezone": platform.timezone,
            "concurrencyPolicy": "Forbid",
            "workflowSpec": {"workflowTemplateRef": {"name": name}},
        }
        resources.append(_resource("CronWorkflow", name, schedule))
    return resources


def templates(graph: Graph, platform: Platform) -> list[Json]:
    root = in_order(graph.ir["root"]["dag"])
    work = [_task(name, task, "workflow") for name, task in root if not is_exit_handler(task)]
    exits = [_task(name, task | {"dependentTasks": []}, "workflow") for name, task in root if is_exit_handler(task)]
    made = [{"name": "pipeline", "dag": {"tasks": work}}, {"name": "on-exit", "dag": {"tasks": exits}}]
    for name, component in graph.ir["components"].items():
        if "dag" in component:
            if component["dag"].keys() != {"tasks"} or any(map(is_exit_handler, component["dag"]["tasks"].values())):
                raise unknown(f"outputs or an exit handler inside {name}")
            tasks = [_task(*task, "inputs") for task in in_order(component["dag"])]
            made.append({"name": name, "inputs": _inputs(component), "dag": {"tasks": tasks}})
    for _, name, task in graph.containers():
        made.append(_container(graph, task, PodPlan.of(platform, name), platform))
    return made


def _task(name: str, task: Json, scope: str) -> Json:
    strange = task.keys() - KNOWN_IN_TASKS | task["inputs"].keys() - {"parameters"}
    strange |= {task.get("triggerPolicy", {}).get("strategy", AFTER_ALL)} - {AFTER_ALL}
    if strange:
        raise unknown(f"{', '.join(sorted(strange))} in {name}")
    values = {key: _value(source, scope) for key, source in task["inputs"]["parameters"].items()}
    made = {"name": name, "template": task["componentRef"]["name"], "arguments": _arguments(values)}
    if needs := task.get("dependentTasks"):
        made["depends"] = " && ".join(f"{other}.Succeeded" for other in needs)
    if needed := condition(task):
        made["when"] = f"{values[needed]} == true"
    return made


def _value(source: Json, scope: str) -> str:
    match source:
        case {"componentInputParameter": name, **rest} if not rest:
            return _variable(scope, "parameters", name)
        case {"taskOutputParameter": {"producerTask": task, "outputParameterKey": name}, **rest} if not rest:
            return _variable("tasks", task, "outputs", "parameters", name)
        case {"runtimeValue": {"constant": str(value)}} if value == RUN_ID:
            return _variable("workflow", "uid")
        case {"runtimeValue": {"constant": str(value)}} if "{{" not in value:
            return value
    raise unknown(f"the input {source}")


def _container(graph: Graph, task: Json, pod: PodPlan, platform: Platform) -> Json:
    component = graph.component(task)
    inputs = {name: _variable("inputs", "parameters", name) for name in parameters(component)}
    program, *words = command_line(graph.container(component), inputs, OUTPUTS)
    memory = {"memory": pod.memory} if pod.memory else {}
    gpus = {platform.gpu_resource: str(pod.gpus)} if pod.gpus else {}
    outputs = [{"name": name, "valueFrom": {"path": f"{OUTPUTS}/{name}"}} for name in parameters(component, "output")]
    return {
        "name": task["componentRef"]["name"],
        "inputs": _inputs(component),
        "outputs": {"parameters": outputs},
        "activeDeadlineSeconds": pod.timeout,
        "retryStrategy": {
            "limit": str(platform.retries),
            "retryPolicy": "Always",
            "expression": RETRY_WHEN,
            "backoff": {"duration": "30s", "factor": 2, "cap": "10m"},
        },
        "nodeSelector": pod.node_selector,
        "tolerations": pod.tolerations,
        "volumes": [
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": pod.shared_memory}},
            {"name": "scratch", "emptyDir": {}},
        ],
        "container": {
            "image": pod.image,
            "command": [program],
            "args": words,
            "env": [{"name": "TRIMTAB_IMAGE", "value": pod.image}],
            "envFrom": [{"secretRef": {"name": platform.secret}}] if platform.secret else [],
            "resources": {"requests": memory | ({"cpu": pod.cpu} if pod.cpu else {}), "limits": memory | gpus},
            "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}, {"name": "scratch", "mountPath": SCRATCH}],
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
        },
    }


def _inputs(component: Json) -> Json:
    given = defaults(component)
    return {"parameters": [{"name": n} | ({"default": given[n]} if n in given else {}) for n in parameters(component)]}


def _arguments(values: dict[str, str]) -> Json:
    return {"parameters": [{"name": name, "value": value} for name, value in values.items()]}


def _variable(*path: str) -> str:
    return "{{" + ".".join(path) + "}}"


def _resource(kind: str, name: str, spec: Json) -> Json:
    metadata = {"name": name, "labels": {"app.kubernetes.io/name": "trimtab"}}
    return {"apiVersion": "argoproj.io/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}
