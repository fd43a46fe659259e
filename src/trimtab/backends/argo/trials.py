"""Enforce `platform.pending_timeout` with trial pods, which ask for what a step asks for and exit at once.

Argo has no limit on waiting alone. A template's `timeout` ends a Pending pod, but it also bounds the running time,
and it is ignored under a retry strategy. So it is set on a trial, and the step starts once its trial has run.

The controller checks a `timeout` only when something wakes it, and a pod that cannot be scheduled never does. So
a timer runs beside each trial. They end each other through two outputs of the workflow, which Argo reads anew each
time it wakes. Neither needs any right to the Kubernetes API.
"""

from dataclasses import replace

from trimtab.backends.argo.pods import OUTPUTS, bare_template
from trimtab.backends.cluster import PodPlan
from trimtab.backends.graph import Json
from trimtab.config.platform import Platform

LABEL = {"trimtab/trial": "true"}
POD_GC = {"strategy": "OnPodCompletion", "labelSelector": {"matchLabels": LABEL}, "deleteDelayDuration": "15s"}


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


def trial_templates(name: str, pod: PodPlan, platform: Platform) -> list[Json]:
    """Return the template `name`, which fails if the pod does not start in time, and those that it uses."""

    def once(event: str, then: str, before: str) -> str:
        return "{{=" + f"workflow.outputs?.parameters?.['{name}-{event}'] == 'yes' ? '{then}' : '{before}'" + "}}"

    def announcing(event: str, source: Json) -> Json:
        return {"parameters": [{"name": event, "globalName": f"{name}-{event}", "valueFrom": source}]}

    def call(part: str) -> Json:
        return {"name": f"{name}-{part}", "template": f"{name}-{part}"}

    limit = pod.pending_timeout
    trial = bare_template(f"{name}-pod", pod, platform, ["true"]) | {
        "metadata": {"labels": LABEL},
        # The longer one becomes the pod's own deadline, whose message would hide why it was waiting.
        "timeout": once("waited", then=f"{limit}s", before=f"{2 * limit + 60}s"),
        "outputs": announcing("ran", {"path": f"{OUTPUTS}/none", "default": "yes"}),
    }
    return [
        {"name": name, "dag": {"tasks": [call("pod"), call("timer")]}},
        trial,
        # Steps, since a DAG's output would reach the workflow only when its parent has ended.
        {"name": f"{name}-timer", "steps": [[call("wait")]], "outputs": announcing("waited", {"expression": "'yes'"})},
        {"name": f"{name}-wait", "suspend": {"duration": once("ran", then="0", before=str(limit + 1))}},
    ]
