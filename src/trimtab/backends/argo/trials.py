"""Enforce `platform.pending_timeout` with trial pods, which ask for what a step asks for and exit at once.

Argo has no limit on waiting alone. A template's `timeout` ends a Pending pod, but it also bounds the running time,
and it is ignored under a retry strategy. So it is set on a trial, and the step starts once its trial has run.

The controller checks a `timeout` only when something wakes it, and a pod that cannot be scheduled never does. So
a timer runs beside each trial. They end each other through two outputs of the workflow, which Argo reads anew each
time it wakes. Neither needs any right to the Kubernetes API.

They are steps and not DAGs. A DAG's output reaches the workflow too late, and `argo stop` fails every DAG at once.
"""

from trimtab.backends.argo.pods import OUTPUTS, bare_template
from trimtab.backends.cluster import PodPlan
from trimtab.backends.graph import Json
from trimtab.config.platform import Platform

LABEL = {"trimtab/trial": "true"}
# Deleting a pod at once would overwrite its node's message, which says why it was waiting.
POD_GC = {"strategy": "OnPodCompletion", "labelSelector": {"matchLabels": LABEL}, "deleteDelayDuration": "5m"}


def exit_templates(first_trial: str, steps: list[Json]) -> list[Json]:
    """Return the exit handler, `on-exit`. It takes `steps` only if the run's first trial ran.

    Otherwise no step has started, and none could now. It only pauses, for Argo to note why that trial was waiting.
    """
    ran = _once(first_trial, "ran", then="true", before="false")
    groups = [[step | {"when": f"{ran} == true"}] for step in steps]
    pause = {"name": "pause", "template": "pause", "when": f"{ran} == false"}
    return [{"name": "on-exit", "steps": [*groups, [pause]]}, {"name": "pause", "suspend": {"duration": "15"}}]


def trial_templates(name: str, pod: PodPlan, platform: Platform) -> list[Json]:
    """Return the template `name`, which fails if the pod does not start in time, and those that it uses."""

    def announcing(event: str, source: Json) -> Json:
        return {"parameters": [{"name": event, "globalName": f"{name}-{event}", "valueFrom": source}]}

    def call(part: str) -> Json:
        return {"name": f"{name}-{part}", "template": f"{name}-{part}"}

    limit = pod.pending_timeout
    trial = bare_template(f"{name}-pod", pod, platform, ["true"]) | {
        "metadata": {"labels": LABEL},
        # The longer one becomes the pod's own deadline, whose message would hide why it was waiting.
        "timeout": _once(name, "waited", then=f"{limit}s", before=f"{2 * limit + 600}s"),
        "outputs": announcing("ran", {"path": f"{OUTPUTS}/none", "default": "yes"}),
    }
    return [
        {"name": name, "steps": [[call("pod"), call("timer")]]},
        trial,
        {"name": f"{name}-timer", "steps": [[call("wait")]], "outputs": announcing("waited", {"expression": "'yes'"})},
        {"name": f"{name}-wait", "suspend": {"duration": _once(name, "ran", then="0", before=str(limit + 1))}},
    ]


def _once(trial: str, event: str, then: str, before: str) -> str:
    """Return an expression whose value changes when a trial announces an event."""
    return "{{=" + f"workflow.outputs?.parameters?.['{trial}-{event}'] == 'yes' ? '{then}' : '{before}'" + "}}"
