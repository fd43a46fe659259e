"""Runs that are disturbed in the middle of tuning."""

import itertools
import time

import pytest

from tests.live.cluster import wait_for
from tests.live.weights import undisturbed_weights, weights_of

STEPS = itertools.count(13)  # a new number for each test, so that tuning is never cached


@pytest.fixture
def held(request, first_runs, live):
    """A workflow whose tuning pod waits in its tenth step."""
    env = {"HOLD": "10"} | getattr(request, "param", {})
    live.set(policy__steps=next(STEPS), platform__stages={"tune-policy": {"env": env}})
    workflow = live.start()
    wait_for(lambda: "holding" in workflow.log("tune-policy(0)"))
    yield workflow
    if not workflow.status.get("finishedAt"):
        workflow.shut_down("Terminate")


def go_on(workflow):
    pod = workflow.pod("tune-policy(0)")
    workflow.namespace.kubectl("exec", pod, "--container=main", "--", "touch", "/tmp/go")


def assert_nothing_was_lost(project, workflow):
    assert workflow.wait()["phase"] == "Succeeded", workflow.nodes()
    [run] = project.runs()
    assert run.info.status == "FINISHED" and "told to stop" not in run.data.tags.get("trimtab.reasons", "")
    steps = [point.step for point in project.mlflow.get_metric_history(run.info.run_id, "policy/kl")]
    assert steps == list(range(1, project.config["policy"]["steps"] + 1))
    assert weights_of(workflow.outcome) == undisturbed_weights(project)


def test_a_deleted_pod_has_time_for_a_checkpoint_and_its_retry_goes_on_from_it(live, held):
    live.namespace.kubectl("delete", "pod", held.pod("tune-policy(0)"), "--wait=false")
    time.sleep(35)  # a step that outlasts Kubernetes' default grace
    go_on(held)
    assert_nothing_was_lost(live, held)
    assert held.outcome["stages"]["tune-policy"]["metrics"]["resumed_from"] == 10
    assert "Going on from the checkpoint of step 10" in held.log("tune-policy(1)")


@pytest.mark.parametrize(("strategy", "words"), [("Terminate", "terminated"), ("Stop", "stopped")])
def test_a_run_that_is_shut_down_is_killed_in_mlflow(live, held, strategy, words):
    held.shut_down(strategy)
    wait_for(lambda: held.nodes()["tune-policy(0)"]["phase"] == "Failed")
    time.sleep(5)  # for Argo's signal to arrive
    go_on(held)
    assert strategy in held.wait()["message"]
    wait_for(lambda: not held.pods("--field-selector=status.phase=Running"))
    run = live.run_of(held)
    assert run.info.status == "KILLED" and words in run.data.tags["trimtab.reasons"]
    assert live.set(policy__steps=12).submit("--wait").json["status"] == "FINISHED"


def test_status_closes_a_run_that_was_terminated_between_pods(first_runs, live):
    waiting = live.set(data__max_length=51, platform__stages={"tokenize": {"memory": "900Ti"}}).start()
    wait_for(lambda: "schedule-tokenize-pod" in waiting.nodes())
    status = ("status", "--json", "--set", f"tracking_uri={live.namespace.forwards['mlflow'].url}")
    assert live(*status).json["runs"][0]["status"] == "RUNNING"
    waiting.shut_down("Terminate")
    waiting.wait()
    assert live(*status).json["runs"][0]["status"] == "KILLED"
    run = live.run_of(waiting)
    assert run.info.status == "KILLED" and "terminated" in run.data.tags["trimtab.reasons"]
    wait_for(lambda: not waiting.pods("--field-selector=status.phase=Pending"))


@pytest.mark.parametrize("held", [{"STAY_AWAKE": "1"}], indirect=True, ids=["awake"])
def test_a_minute_without_mlflow_and_then_without_s3_loses_nothing(live, held):
    with live.namespace.cut_off("mlflow"):
        time.sleep(60)
        # A request that gets no answer takes two timeouts to fail, which is just over a minute.
        wait_for(lambda: "MLflow is not taking metrics" in held.log("tune-policy(0)"), 60)
    with live.namespace.cut_off("s3"):
        go_on(held)
        time.sleep(60)
        assert held.nodes()["tune-policy(0)"]["phase"] == "Running", "its last steps are done, and it cannot publish"
    assert_nothing_was_lost(live, held)
