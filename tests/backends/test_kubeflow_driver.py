"""The IR against the rules of KFP's driver and launcher, as read in their source. No KFP backend runs here."""

import json
import os
import re
from unittest.mock import patch

import pytest
import yaml
from kfp import compiler, dsl

from pipelines.reward_only import reward_only
from tests.project import trimtab
from trimtab.backends.graph import Graph, parameters
from trimtab.runtime.pod_environment import POD_FIELDS, TRIALS, reveal_hidden

# The launcher fills these and no others.
FILLED = re.compile(
    r"\{\{\$(\.inputs\.parameters\['\w+'\]|\.outputs\.parameters\['\w+'\]\.output_file"
    r"|\.outputs\.artifacts\['\w+'\]\.(path|uri))?\}\}"
)
# The pod settings of kfp-kubernetes 2.15.0. That release refuses a pipeline with any other.
POD_SETTINGS = """secretAsVolume secretAsEnv pvcMount nodeSelector podMetadata imagePullSecret imagePullPolicy
configMapAsVolume configMapAsEnv activeDeadlineSeconds fieldPathAsEnv tolerations genericEphemeralVolume nodeAffinity
podAffinity enabledSharedMemory emptyDirMounts""".split()  # noqa: SIM905


def check_as_the_driver_does(ir):
    graph = Graph(ir)
    for parent in (each for each in (ir["root"], *ir["components"].values()) if "dag" in each):
        tasks = parent["dag"]["tasks"]
        for name, task in tasks.items():
            given = task["inputs"]["parameters"]
            assert parameters(graph.component(task)).keys() <= given.keys(), f"{name} relies on a default"
            assert set(task.get("dependentTasks", [])) <= tasks.keys()
            assert "policy" not in task.get("retryPolicy", {}), "2.17 refuses this field"
            for source in given.values():
                if output := source.get("taskOutputParameter"):
                    producer = output["producerTask"]
                    assert producer in task["dependentTasks"]
                    assert output["outputParameterKey"] in parameters(graph.component(tasks[producer]), "output")
                elif constant := source.get("runtimeValue"):
                    assert constant["constant"] == dsl.PIPELINE_JOB_ID_PLACEHOLDER or "{{" not in constant["constant"]
                else:
                    assert source["componentInputParameter"] in parameters(parent)
    for executor in ir["deploymentSpec"]["executors"].values():
        words = executor["container"]["command"] + executor["container"]["args"]
        assert not [word for word in words if "{{" in word and not FILLED.fullmatch(word)]


@pytest.mark.parametrize(
    "sets",
    [
        (),
        ("policy.method=ilql", "data.texts=s3://trimtab/texts.txt"),
        ("data={}", "label={scorer: {contains: good}}", "promote=null"),
        ("data={}", "policy={method: dpg, constraints: [{scorer: {contains: good}}]}"),
    ],
)
def test_a_pruned_pipeline_keeps_the_drivers_rules(nightly, sets):
    check_as_the_driver_does(nightly("kfp", *sets)[0])


def test_the_example_of_another_teams_pipeline_keeps_them_too(tmp_path):
    compiler.Compiler().compile(reward_only, str(tmp_path / "other.yaml"))
    check_as_the_driver_does(next(yaml.safe_load_all((tmp_path / "other.yaml").read_text())))


def test_that_check_finds_an_input_that_is_left_out(nightly):
    ir = nightly("kfp")[0]
    del next(task for _, name, task in Graph(ir).containers() if name == "tokenize")["inputs"]["parameters"]["label"]
    with pytest.raises(AssertionError, match="tokenize relies on a default"):
        check_as_the_driver_does(ir)


def test_the_pod_settings_are_those_of_2_15_and_leave_the_launchers_aws_settings_alone(nightly):
    sets = ("env={AWS_REGION: ours, A: $(B)}", "disk=9Gi", "image_pull_secrets=[a]", "node_selector={a: b}")
    ir, platform = nightly("kfp", *(f"platform.{each}" for each in sets))
    pod = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]["exec-tune-policy"]
    assert pod.keys() <= set(POD_SETTINGS) and pod["genericEphemeralVolume"][0]["size"] == "9Gi"
    env = {
        each["name"]: each["value"]
        for each in ir["deploymentSpec"]["executors"]["exec-tune-policy"]["container"]["env"]
    }
    env |= {each["envVar"]: "ours" for each in pod["secretAsEnv"][0]["keyToEnv"] if "SESSION" not in each["secretKey"]}
    assert not [name for name in env if name.startswith("AWS_")] and (env["A"], env["TRIMTAB_GPUS"]) == ("$$(B)", "1")

    with patch.dict(os.environ, env, AWS_SESSION_TOKEN="the launcher's"):
        reveal_hidden()
        assert {os.environ[f"AWS_{name}"] for name in ("REGION", "ACCESS_KEY_ID", "ENDPOINT_URL")} == {"ours"}
        assert "AWS_SESSION_TOKEN" not in os.environ


def test_start_tries_each_new_kind_of_pod_for_what_it_does_not_hold_itself(nightly):
    def trials(*sets):
        ir, platform = nightly("kfp", *sets)
        env = {
            each["name"]: each["value"] for each in ir["deploymentSpec"]["executors"]["exec-start"]["container"]["env"]
        }
        fields = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]["exec-start"]["fieldPathAsEnv"]
        assert (TRIALS in env) == (POD_FIELDS.keys() <= {each["name"] for each in fields})
        jobs = json.loads(env.get(TRIALS, "{}"))
        return {name: job["spec"]["template"]["spec"]["containers"][0]["resources"] for name, job in jobs.items()}

    assert not trials("platform={image: a}")
    stages = "{tune-policy: {memory: 24Gi, gpus: 2}, evaluate: {image: b}}"
    assert trials(f"platform={{image: a, memory: 8Gi, stages: {stages}}}") == {
        "schedule-tune-policy": {
            "requests": {"memory": str(16 * 2**30)},
            "limits": {"memory": str(16 * 2**30), "nvidia.com/gpu": "2"},
        },
        "pull-evaluate": {"requests": {"memory": "128Mi"}, "limits": {"memory": "128Mi"}},
    }


@pytest.mark.slow
def test_finish_puts_the_metrics_where_the_launcher_reads_them(project):
    name, folder = project.run()["execution"], project.folder
    outputs = [f"--{output}={folder / output}" for output in ("report", "metrics", "verdict")]
    executor_input = json.dumps({"outputs": {"outputFile": str(folder / "launcher/output_metadata.json")}})
    config = json.dumps(project.config | {"store": str(folder / "trimtab-store")})
    result = trimtab(
        "step", "finish", "--config", config, "--execution", name, *outputs, "--executor-input", executor_input
    )
    [metrics] = json.loads((folder / "launcher/output_metadata.json").read_text())["artifacts"]["metrics"]["artifacts"]
    assert metrics["metadata"]["reward/accuracy"] > 0.5 and (folder / "verdict").read_text() == result.out.strip()
