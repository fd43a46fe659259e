"""The pipeline as an Argo WorkflowTemplate, and its schedule as a CronWorkflow. Pods run KFP's components."""

from itertools import pairwise

from trimtab.backends.argo.pods import step_template
from trimtab.backends.argo.trials import POD_GC, exit_templates, trial_templates
from trimtab.backends.cluster import POD_SECURITY, PodPlan, cluster_parameter, platform_of, resource_name, trials_for
from trimtab.backends.graph import Graph, Json, defaults, parameters
from trimtab.config.platform import Platform
from trimtab.config.schema import Config
from trimtab.runtime import pod_environment
from trimtab.stages.catalog import stages_of

GROUP, VERSION = "argoproj.io", "v1alpha1"
SECONDS_KEPT = 7 * 86400  # then an ended workflow is deleted, with its pods and their logs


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
        "templates": _templates(graph, stages_of(config, until), platform, name),
    }
    resources = [resource("WorkflowTemplate", name, spec)]
    if platform.schedule:
        schedule = {
            "schedules": [platform.schedule],
            "timezone": platform.timezone,
            "concurrencyPolicy": "Forbid",
            "workflowSpec": spec,  # Argo rejects a reference to a template that it has not seen yet
        }
        resources.append(resource("CronWorkflow", name, schedule))
    return resources


def _templates(graph: Graph, stages: dict[str, list[str]], platform: Platform, mutex: str) -> list[Json]:
    tasks = {name: task for _, name, task in graph.containers()}
    pods = {name: PodPlan.of(platform, name) for name in ("start", *stages)}
    finish = {"finish": PodPlan.of(platform, "finish")}
    trials = trials_for(pods) | trials_for(finish)  # the exit handler cannot count on a trial that ran hours earlier

    def step(name: str, **inputs: str) -> list[Json]:
        """Return the step's trials, and then the step."""
        inputs |= {"config": _variable("workflow", "parameters", "config"), "execution": _variable("workflow", "uid")}
        own = {"name": name, "template": tasks[name]["componentRef"]["name"], "arguments": _arguments(inputs)}
        return [*({"name": trial, "template": trial} for trial in trials[name]), own]

    start = step("start", **{name: _variable("workflow", "parameters", name) for name in ("overrides", "until")})
    if_pending = {"name": "stages", "template": "stages", "when": f"{_output('start', 'pending')} == true"}
    work = [
        task
        for name, upstream in stages.items()
        for task in step(name, **{other.replace("-", "_"): _output(other, "uri") for other in upstream})
    ]
    made = [_in_turn("pipeline", [*start, if_pending]), _in_turn("stages", work)]
    made += exit_templates(next(iter(trials["start"])), step("finish"))
    for name, pod in (pods | finish).items():
        env = {pod_environment.MUTEX: f"{_variable('workflow', 'namespace')}/{mutex}"}
        if name in finish:  # in base64, since a pod's message may look like a template or a variable
            env[pod_environment.FAILURES] = "{{=sprig.b64enc(workflow.failures)}}"
        inputs = _inputs(graph.component(tasks[name]))
        made.append(step_template(graph, tasks[name], pod, platform, env) | {"inputs": inputs})
        made += [each for trial in trials[name].items() for each in trial_templates(*trial, platform)]
    return made


def _in_turn(name: str, tasks: list[Json]) -> Json:
    """Return a DAG in which each task waits for the one before it."""
    later = [task | {"depends": f"{before['name']}.Succeeded"} for before, task in pairwise(tasks)]
    return {"name": name, "dag": {"tasks": [tasks[0], *later]}}


def _output(task: str, name: str) -> str:
    return _variable("tasks", task, "outputs", "parameters", name)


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
