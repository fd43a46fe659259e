"""The trial Jobs of a pipeline for KFP, which has no limit on how long a pod waits. `start` runs them."""

import json
from dataclasses import replace
from decimal import Decimal

from kubernetes.utils import parse_quantity

from trimtab.backends.cluster import PodPlan, container, job, trials_for
from trimtab.backends.graph import Json
from trimtab.config.platform import Platform
from trimtab.runtime import pod_environment

LEAST_CPU, LEAST_MEMORY = "100m", "128Mi"
NO_SIDECAR = {"sidecar.istio.io/inject": "false"}  # Kubeflow's would keep the pod running


def trial_environment(platform: Platform, stages: list[str]) -> dict[str, str]:
    """Return the variable that hands the Jobs to `start`. It needs none where every pod is like its own."""
    pods = {name: PodPlan.of(platform, name) for name in ("start", *stages)}
    trials = trials_for(pods)
    jobs = {name: _job(pod, pods["start"], platform) for stage in stages for name, pod in trials[stage].items()}
    return {pod_environment.TRIALS: json.dumps(jobs)} if jobs else {}


def _job(pod: PodPlan, start: PodPlan, platform: Platform) -> Json:
    """The real pod can also have what `start` holds meanwhile, so its trial asks only for the rest."""
    cpu, memory = _less(pod.cpu, start.cpu, LEAST_CPU), _less(pod.memory, start.memory, LEAST_MEMORY)
    trial = replace(pod, cpu=cpu, memory=memory, gpus=max(0, pod.gpus - start.gpus), disk=None)
    main = container(trial, platform, ["true"])
    return job(trial, platform, main, NO_SIDECAR, activeDeadlineSeconds=2 * pod.pending_timeout + 600)


def _less(wanted: str | None, held: str | None, least: str) -> str | None:
    if not (wanted and held):
        return wanted
    rest: Decimal = parse_quantity(wanted) - parse_quantity(held)
    return f"{rest:f}" if rest > parse_quantity(least) else least
