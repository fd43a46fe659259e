"""What a run on KFP depends on, shown on the Argo beneath it."""

import json
import time
from contextlib import suppress

import pytest
import yaml

from tests.live.cluster import wait_for
from tests.project import ROOT
from trimtab.backends.argo.resources import compile_argo
from trimtab.backends.cluster import POD_SECURITY, PodPlan, container, escaped_env, volumes
from trimtab.backends.kubeflow.trials import trial_environment
from trimtab.config.platform import Platform
from trimtab.config.reading import read_config
from trimtab.runtime.pod_environment import MUTEX, POD_FIELDS

# It answers every request, and prints the status in its body.
WEBHOOK = """
import json
from http.server import BaseHTTPRequestHandler, HTTPServer
class Printing(BaseHTTPRequestHandler):
    def do_POST(self):
        print(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["status"], flush=True)
        self.send_response(204)
        self.end_headers()
    def log_message(self, *_): pass
HTTPServer(("", 8000), Printing).serve_forever()
"""


def bare_pod(namespace, command):
    pod = PodPlan(namespace.image, gpus=0)
    return container(pod, Platform(image=namespace.image), command), volumes(pod)


def start_as_kfp(project, **stages):
    """Start a run with no mutex, whose `start` has KFP's trial Jobs for these settings of its stages."""
    config = read_config(project.file)
    spec = compile_argo(config, upload=True)[0]["spec"]
    del spec["synchronization"]
    [env] = [each["container"]["env"] for each in spec["templates"] if each["name"] == "comp-start"]
    env[:] = [each for each in env if each["name"] != MUTEX]
    env += escaped_env(trial_environment(Platform(image=config.platform.image, stages=stages), list(stages)))
    env += [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in POD_FIELDS.items()]
    return project.namespace.start(spec)


@pytest.fixture
def webhook(namespace):
    """Its URL, and a function that returns the statuses that it has got."""
    main, mounts = bare_pod(namespace, ["python", "-c", WEBHOOK])
    spec = {"containers": [main | {"name": "main"}], "volumes": mounts, "securityContext": POD_SECURITY}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "webhook"}, "spec": spec}
    namespace.kubectl("create", "-f", "-", given=json.dumps(pod))
    address = wait_for(lambda: namespace.get("pod", "webhook")["status"].get("podIP"))
    yield (f"http://{address}:8000", lambda: namespace.kubectl("logs", "webhook").split())
    namespace.kubectl("delete", "pod", "webhook", "--grace-period=1")


def test_trial_jobs_bound_a_pod_that_cannot_start_and_a_later_run_closes_a_terminated_one(live, webhook):
    url, told = webhook
    live.namespace.kubectl("apply", "-k", ROOT / "infra/nodes")
    live.set(data__max_length=52, platform__webhook=url, platform__stages={"evaluate": {"pending_timeout": "10s"}})
    terminated = start_as_kfp(live, tokenize={"memory": "900Ti"})
    wait_for(lambda: live.namespace.get("jobs").get("items"))
    terminated.shut_down("Terminate")
    wait_for(lambda: told() == ["KILLED"])

    deleted = start_as_kfp(live, tokenize={"memory": "900Ti"})
    wait_for(lambda: len(live.runs()) == 2)
    # KFP's launcher passes no signal on, so nothing of this run gets to close it.
    killing = "import psutil; [each.kill() for each in psutil.process_iter() if each.name() == 'trimtab']"
    with suppress(AssertionError):  # the command may end with its container
        live.namespace.kubectl("exec", deleted.pod("start(0)"), "--container=main", "--", "python", "-c", killing)
    live.namespace.kubectl("delete", "workflow", deleted.name)
    assert live.runs()[1].info.status == "RUNNING"

    bounded = start_as_kfp(live, tokenize={"memory": "200Mi"}, evaluate={"memory": "900Ti"})
    assert "evaluate cannot start. Its pod could not be scheduled" in bounded.output("verdict")
    assert bounded.attempts() == ["start(0)", "finish(0)"]
    assert [run.info.status for run in live.runs()] == told() == ["KILLED", "KILLED", "FAILED"]
    wait_for(lambda: not live.namespace.get("jobs").get("items"))


def test_the_overlays_policy_retries_a_deleted_pod_and_no_error(namespace):
    patches = yaml.safe_load((ROOT / "infra/kubeflow/kustomization.yaml").read_text())["patches"]
    defaults = yaml.safe_load(yaml.safe_load(patches[1]["patch"])["data"]["workflowDefaults"])["spec"]
    # As KFP's launcher does, it ends with 143 at once when it is told to stop, and with 1 after any error.
    script = "[ {{retries}} = 2 ] && exit 1; trap 'exit 143' TERM; echo waiting; sleep 900 & wait"
    main, mounts = bare_pod(namespace, ["sh", "-c", script])
    retries = defaults["templateDefaults"]["retryStrategy"] | {"limit": "5"}
    templates = [
        {"name": "all", "steps": [[{"name": "step", "template": "step"}]]},
        {"name": "step", "container": main, "volumes": mounts, "retryStrategy": retries},
    ]
    account = {"serviceAccountName": "trimtab", "securityContext": POD_SECURITY}
    workflow = namespace.start({"entrypoint": "all", "templates": templates} | account)
    for attempt in ("step(0)", "step(1)"):
        wait_for(lambda attempt=attempt: "waiting" in workflow.log(attempt))
        time.sleep(20)  # Argo makes a pod again, with no retry, if it vanishes within its first seconds
        namespace.kubectl("delete", "pod", workflow.pod(attempt), "--wait=false")
    assert workflow.wait()["phase"] == "Failed" and workflow.attempts() == ["step(0)", "step(1)", "step(2)"]
