"""Tuning with FSDP on two pods, beside one."""

import re
import subprocess
import time

import pytest
import torch
from safetensors.torch import load, load_file

from tests.live.cluster import wait_for
from trimtab.store.storage import storage_for

POLICY = {"steps": 7, "batch_size": 8, "optimizer": "sgd", "learning_rate": 0.05, "fsdp": True}


@pytest.fixture(scope="module")
def tune(new_project):
    """Starts a workflow that tunes anew, with these settings for its tuning pods."""
    project = new_project().set(policy=POLICY, normalize=False)

    def start(retries=3, **pod):
        project.set(platform__retries=retries, platform__stages={"tune-policy": pod})
        return project.start("--until", "tune-policy", "--force", "tune-policy")

    return start


@pytest.fixture(scope="module")
def one_pods_weights(tune, models):
    tuned, base = weights_of(tune()), load_file(models() / "model.safetensors")
    assert max((tuned[name] - base[name]).abs().max() for name in base) > 1e-3, "tuning moved them well past rounding"
    return tuned


@pytest.fixture
def held(tune, request):
    """A workflow whose two nodes wait in their fifth step."""
    workflow = tune(nodes=2, env={"HOLD": "5"}, **getattr(request, "param", {}))
    wait_for(lambda: "holding" in workflow.log("tune-policy(0)"))
    yield workflow
    if not workflow.status.get("finishedAt"):
        workflow.shut_down("Terminate")


def weights_of(workflow):
    assert workflow.wait()["phase"] == "Succeeded", workflow.nodes()
    stage = workflow.outcome["stages"]["tune-policy"]
    assert not stage["cached"]
    return load(storage_for(stage["uri"]).read(f"{stage['uri']}/model.safetensors"))


def other_nodes(namespace):
    pods = namespace.get("pods", "--selector=trimtab/node,batch.kubernetes.io/job-name").get("items", [])
    return [pod["metadata"]["name"] for pod in pods]


def go_on(workflow):
    time.sleep(15)  # for the signal to arrive
    workflow.namespace.kubectl("exec", workflow.pod("tune-policy(0)"), "--container=main", "--", "touch", "/tmp/go")


def assert_nothing_is_left(workflow):
    namespace = workflow.namespace
    wait_for(lambda: not other_nodes(namespace) and not workflow.pods("--field-selector=status.phase=Running"), 180)
    assert not namespace.get("jobs").get("items"), "a Job is deleted before its pods are"


def test_two_pods_tune_to_the_weights_of_one(tune, one_pods_weights):
    workflow = tune(nodes=2)
    torch.testing.assert_close(weights_of(workflow), one_pods_weights, atol=2e-5, rtol=1e-4)
    assert "Waiting for 1 more node" in workflow.log("tune-policy(0)") and "tune-policy(1)" not in workflow.nodes()
    assert_nothing_is_left(workflow)


@pytest.mark.parametrize("node", [0, 1])
def test_deleting_either_pod_ends_in_the_same_weights(one_pods_weights, held, node):
    pods = [held.pod("tune-policy(0)"), *other_nodes(held.namespace)]
    held.namespace.kubectl("delete", "pod", pods[node], "--wait=false")
    go_on(held)
    torch.testing.assert_close(weights_of(held), one_pods_weights, atol=2e-5, rtol=1e-4)
    # Node 1 has ended the fifth step, and waits for node 0, so it notices its signal only after the sixth.
    assert held.outcome["stages"]["tune-policy"]["metrics"]["resumed_from"] in (5, 6)
    assert ("tune-policy(1)" in held.nodes()) == (node == 0), "node 0 restarts the group without the engine's help"
    assert_nothing_is_left(held)


def test_a_stopped_run_leaves_no_node_running(held):
    assert len(other_nodes(held.namespace)) == 1
    held.shut_down("Stop")
    wait_for(lambda: held.nodes()["tune-policy(0)"]["phase"] == "Failed")
    go_on(held)
    assert "Stop" in held.wait()["message"]
    assert_nothing_is_left(held)
    assert "Stopped after step 5" in held.log("tune-policy(0)")


@pytest.mark.parametrize("held", [{"retries": 0}], indirect=True)
def test_the_other_node_ends_by_itself_when_node_zero_is_killed(held):
    [launcher] = re.findall(r"holding under (\d+)", held.log("tune-policy(0)"))
    kill = ["exec", held.pod("tune-policy(0)"), "--container=main", "--", "sh", "-c", f"kill -9 {launcher}"]
    subprocess.run([*held.namespace.command, *kill], check=False)  # it may end with the container
    assert held.wait()["phase"] == "Failed"
    assert_nothing_is_left(held)
