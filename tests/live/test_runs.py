"""Runs that go well."""

import json
import os
import socket
from urllib.parse import urlsplit

import pytest
import yaml

from tests.live.cluster import Workflow
from tests.live.weights import undisturbed_weights, weights_of
from tests.project import pairs, trimtab
from tests.rollouts.agents import call, save_agent
from trimtab.operations.recipes import CALCULATOR

KFP_HOST = os.environ.get("TRIMTAB_KFP_HOST")
QUICK_GATE = {"samples": 16, "max_samples": 16}


def reward_model_and_ppo(project):
    project.set(data__preferences="pairs.jsonl", reward={"learning_rate": 0.003})
    project.set(policy={"method": "ppo", "steps": 2, "batch_size": 8}, promote=QUICK_GATE)
    return ["tokenize", "train-reward", "normalize", "tune-policy", "evaluate", "promote"]


def sft_reward_model_and_ppo(project):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(60)]
    project.set(data__demonstrations=project.write("sft.jsonl", rows), sft={"learning_rate": 0.01})
    return ["sft", *reward_model_and_ppo(project)]


# Each sets up a project, and returns the stages that it should run.
PIPELINES = [sft_reward_model_and_ppo]


@pytest.mark.parametrize("set_up", PIPELINES)
def test_a_whole_pipeline_on_argo(live, set_up):
    stages = set_up(live)
    result = live.submit("--wait", "--override", "seed=7").json
    workflow = Workflow(live.namespace, result["workflow"])
    assert list(result["stages"]) == stages and result["status"] == "FINISHED"
    assert workflow.attempts() == [f"{step}(0)" for step in ("start", *stages, "finish")]
    assert workflow.output("verdict").startswith(result["verdict"]) and result["verdict"] in workflow.log("finish(0)")
    [run] = live.runs()
    assert (run.info.run_id, run.info.status, run.data.params["seed"]) == (result["run_id"], "FINISHED", "7")


@pytest.mark.skipif(not KFP_HOST, reason="it needs Kubeflow Pipelines: make cluster-check KFP_HOST=URL")
@pytest.mark.parametrize("set_up", PIPELINES)
def test_a_whole_pipeline_on_kubeflow(live, set_up):
    stages = set_up(live)
    assert live.submit("--host", KFP_HOST, "--wait").json["state"] == "SUCCEEDED"
    [run] = live.runs()
    assert run.info.status == "FINISHED" and all(f"trimtab.uri.{stage}" in run.data.tags for stage in stages)


def test_a_sweep_nests_a_run_for_each_value_and_registers_only_the_best(live, monkeypatch):
    # A sweep's client uses the config's MLflow too, so here the pods' name for it leads to the forwarded port.
    resolve, forwarded = socket.getaddrinfo, urlsplit(live.namespace.forwards["mlflow"].url)
    places = {("mlflow", 5000): (forwarded.hostname, forwarded.port)}
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **k: resolve(*places.get(a[:2], a[:2]), *a[2:], **k))
    monkeypatch.setenv("no_proxy", "mlflow,127.0.0.1")

    result = live.set(policy__steps=2, promote=QUICK_GATE).submit("--grid", "policy.kl_coef=[0.01,1]").json
    nested = [run for run in live.runs() if run.data.tags.get("mlflow.parentRunId") == result["run_id"]]
    assert [float(run.data.params["policy.kl_coef"]) for run in nested] == [0.01, 1]
    assert len(live.mlflow.search_model_versions(f"name = '{live.config['name']}'")) == 1


def test_pods_give_the_weights_of_a_local_run(first_runs):
    project, workflows = first_runs
    assert {weights_of(workflow.outcome) for workflow in workflows} == {undisturbed_weights(project)}


def test_two_runs_submitted_together_do_not_overlap(first_runs):
    _, workflows = first_runs
    earlier, later = sorted(workflows, key=lambda workflow: workflow.status["finishedAt"])
    assert min(node["startedAt"] for node in later.nodes().values()) >= earlier.nodes()["finish(0)"]["finishedAt"]
    assert later.attempts() == ["start(0)", "finish(0)"]


def test_doctor_finds_the_cluster_well_and_names_what_is_not(live):
    live.set(tracking_uri=live.namespace.forwards["mlflow"].url, platform__schedule="0 2 * * *")
    checks = live("doctor", "--namespace", live.namespace.name, "--json").json["checks"]
    assert "accepts this config's Argo resources" in checks["engine"]["detail"]
    assert "AWS_SECRET_ACCESS_KEY" in checks["secret"]["detail"] and "can be read back" in checks["artifacts"]["detail"]
    live.set(platform__secret="absent", platform__service_account="default")
    live("doctor", "--namespace", live.namespace.name).refused("no Secret absent", "may not create workflowtaskresults")


def test_the_agent_recipe_on_argo(live):
    """Its own files and config, with a tiny model and fewer steps."""
    (folder := live.folder / "recipe").mkdir()
    assert trimtab("init", folder, "--recipe", "agent").status == 0
    own = {key: live.config[key] for key in ("name", "store", "tracking_uri", "platform")}
    live.config, live.file = yaml.safe_load((folder / "trimtab.yaml").read_text()) | own, folder / "trimtab.yaml"
    # The tokenizer makes single tokens of what the demonstrations have in common, so a tiny model can learn a call.
    shared = [f"system\nTools:\n{json.dumps(CALCULATOR)}\n", *call("calculator", expression="@").split("@")]
    live.set(model=str(save_agent(folder / "model", shared * 4)), data__max_length=1024, generation__temperature=0.5)
    live.set(sft={"epochs": 24, "learning_rate": 0.01}, policy__steps=2, monitor__checks=0, promote=QUICK_GATE)
    result = live.set(normalize__samples=8, evaluate__samples=16).submit("--wait").json
    assert list(result["stages"]) == ["sft", "tokenize", "normalize", "tune-policy", "evaluate", "promote"]
    metrics = result["stages"]["evaluate"]["metrics"]
    assert result["status"] == "FINISHED" and metrics["tool_calls"] > metrics["tool_errors"]
