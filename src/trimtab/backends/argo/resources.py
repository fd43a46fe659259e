"""Translate the compiled pipeline into an Argo WorkflowTemplate, and a schedule into a CronWorkflow."""

from collections.abc import Iterable

from trimtab.backends.argo.pods import step_template
from trimtab.backends.argo.trials import POD_GC, exit_templates, trial_templates, trials_for
from trimtab.backends.cluster import PodPlan, cluster_parameter, platform_of, resource_name
from trimtab.backends.graph import (
    AFTER_ALL,
    RUN_ID,
    Graph,
    Json,
    condition,
    defaults,
    in_order,
    is_exit_handler,
    parameters,
    unknown,
)
from trimtab.backends.pod_specs import POD_SECURITY
from trimtab.config.platform import Platform
from trimtab.config.schema import Config
from trimtab.runtime import pod_environment
from trimtab.stages.catalog import STAGES, stages_of

GROUP, VERSION = "argoproj.io", "v1alpha1"
SECONDS_KEPT = 7 * 86400  # then an ended workflow is deleted, with its pods and their logs
KNOWN_IN_TASKS = {"cachingOptions", "componentRef", "dependentTasks", "inputs", "taskInfo", "triggerPolicy"}


def compile_argo(config: Config, upload: bool = False) -> list[Json]:
    platform_of(config)  # first, since nothing else matters without it
    return resources_for(config, cluster_parameter(config, upload))


def resources_for(config: Config, parameter: str, until: str = "") -> list[Json]:
    """Return the WorkflowTemplate, and the CronWorkflow if there is a schedule. Pods get `parameter` as the config."""
    platform, name = platform_of(config), resource_name(config)
    graph = Graph.of(config, until)
    arguments = {"config": parameter, **defaults(graph.ir["root"])}
    spec = {
        "entrypoint": "pipeline",
        "onExit": "on-exit",
        "arguments": _arguments(arguments),
        "serviceAccountName": platform.service_account,
        "imagePullSecrets": [{"name": secret} for secret in platform.image_pull_secrets],
        "synchronization": {"mutexes": [{"name": name}]},  # Forbid, below, does not hold back a manual run
        "securityContext": POD_SECURITY,
        "activeDeadlineSeconds": platform.longest_run(["start", *stages_of(config)]),
        "podGC": POD_GC,
        "ttlStrategy": {"secondsAfterCompletion": SECONDS_KEPT},
        "templates": templates(graph, platform, name),
    }
    resources = [resource("WorkflowTemplate", name, spec)]
    if platform.schedule:
        schedule = {
            "schedules": [platform.schedule],
            "timezone": platform.timezone,
            "concurrencyPolicy": "Forbid",
            "workflowSpec": {"workflowTemplateRef": {"name": name}},
        }
        resources.append(resource("CronWorkflow", name, schedule))
    return resources


def templates(graph: Graph, platform: Platform, mutex: str) -> list[Json]:
    tasks = {name: task for _, name, task in graph.containers()}
    pods = {name: PodPlan.of(platform, name) for name in ("start", *STAGES, "finish") if name in tasks}
    # The exit handler cannot count on a trial that ran hours earlier.
    finish = {"finish": pods.pop("finish")}
    trials = trials_for(pods) | trials_for(finish)

    def dag(steps: list[tuple[str, Json]], scope: str) -> Json:
        return {
            "tasks": [each for name, task in steps for each in _after(trials.get(name, {}), _task(name, task, scope))]
        }

    root = in_order(graph.ir["root"]["dag"])
    work = [(name, task) for name, task in root if not is_exit_handler(task)]
    exits = [{"name": trial, "template": trial} for trial in trials["finish"]]
    exits += [_task(name, task | {"dependentTasks": []}, "workflow") for name, task in root if is_exit_handler(task)]
    made = [{"name": "pipeline", "dag": dag(work, "workflow")}, *exit_templates(next(iter(trials["start"])), exits)]
    for name, component in graph.ir["components"].items():
        if "dag" in component:
            if component["dag"].keys() != {"tasks"} or any(map(is_exit_handler, component["dag"]["tasks"].values())):
                raise unknown(f"outputs or an exit handler inside {name}")
            made.append({"name": name, "inputs": _inputs(component), "dag": dag(in_order(component["dag"]), "inputs")})
    for name, pod in (pods | finish).items():
        env = {pod_environment.MUTEX: f"{_variable('workflow', 'namespace')}/{mutex}"}
        if name in finish:  # in base64, since a pod's message may look like a template or a variable
            env[pod_environment.FAILURES] = "{{=sprig.b64enc(workflow.failures)}}"
        inputs = _inputs(graph.component(tasks[name]))
        made.append(step_template(graph, tasks[name], pod, platform, env) | {"inputs": inputs})
        made += [each for trial in trials[name].items() for each in trial_templates(*trial, platform)]
    return made


def _after(trials: Iterable[str], task: Json) -> list[Json]:
    """Return the trials and then the task. The first of them waits for what the task waited for."""
    chain: list[Json] = []
    depends = {key: task[key] for key in ("depends",) if key in task}
    for trial in trials:
        chain.append({"name": trial, "template": trial} | depends)
        depends = {"depends": f"{trial}.Succeeded"}
    return [*chain, task | depends]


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


def _inputs(component: Json) -> Json:
    given = defaults(component)
    return {"parameters": [{"name": n} | ({"default": given[n]} if n in given else {}) for n in parameters(component)]}


def _arguments(values: dict[str, str]) -> Json:
    return {"parameters": [{"name": name, "value": value} for name, value in values.items()]}


def _variable(*path: str) -> str:
    return "{{" + ".".join(path) + "}}"


def resource(kind: str, name: str, spec: Json) -> Json:
    metadata = {"name": name, "labels": {"app.kubernetes.io/name": "trimtab"}}
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": kind, "metadata": metadata, "spec": spec}
