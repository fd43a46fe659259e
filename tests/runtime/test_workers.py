"""Training stages under torchrun."""

import signal
import time

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.project import ended, pairs, spawn
from trimtab.config.reading import read_config
from trimtab.runtime.execution import Execution
from trimtab.runtime.stage import process_count

pytestmark = pytest.mark.slow

SGD = {"optimizer": "sgd", "learning_rate": 0.05, "fsdp": True}
SECOND_FAILS = """
import os

def vowels(prompts, responses):
    assert os.environ.get("RANK") != "1", "no luck"
    return [len(text) for text in responses]
"""


def test_two_processes_publish_what_one_does_into_one_run(project):
    project.set(reward=SGD, policy=SGD | {"steps": 3, "batch_size": 7, "lora_rank": 2}, monitor={"checks": 1})
    project.set(evaluate__judge={"function": "scorers.py:vowels"})
    two, one = project.stages("--processes", 2), project.stages("--set", "store=other")
    for stage in ("train-reward", "tune-policy"):
        models = (load_file(f"{run[stage]['uri'].removeprefix('file://')}/model.safetensors") for run in (two, one))
        torch.testing.assert_close(*models, atol=2e-5, rtol=1e-4)
    folder = two["tune-policy"]["uri"].removeprefix("file://")
    assert not any(AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1].values())
    together, _ = project.runs()
    assert [point.step for point in project.mlflow.get_metric_history(together.info.run_id, "policy/kl")] == [1, 2, 3]
    assert project.rerun() == []


@pytest.mark.parametrize("method", [pytest.param("dpo", marks=pytest.mark.thorough), "kto"])
def test_two_processes_learn_without_rollouts_as_one_does(project, method):
    data = {"preferences" if method == "dpo" else "feedback": "pairs.jsonl"}
    project.set(data=data, policy=SGD | {"method": method, "batch_size": 7, "epochs": 0.2})
    if method == "dpo":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(30)]
        project.set(data__demonstrations=project.write("sft.jsonl", rows), sft=SGD | {"batch_size": 7})
    two, one = (
        project.stages("--until", "tune-policy", *more) for more in (("--processes", 2), ("--set", "store=other"))
    )
    weights = (load_file(f"{run['tune-policy']['uri']}/model.safetensors") for run in (two, one))
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)


def test_a_fault_in_one_process_keeps_its_message_and_status(project):
    project.scored_by().write("scorers.py", SECOND_FAILS)
    project("run", "--processes", 2).refused("no luck")


def test_sigterm_reaches_all_processes_and_one_can_go_on(project):
    project.scored_by(policy={"steps": 150, "batch_size": 4, "checkpoint_every": 5})
    process = spawn("run", project.file, "--processes", 2, "--until", "tune-policy")
    while process.poll() is None and not any(project.folder.glob("trimtab-store/checkpoints/*/*/manifest.json")):
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    result = ended(process)
    assert result.status == 143 and "Traceback" not in result.err, result.err
    step = project.stages("--until", "tune-policy")["tune-policy"]["metrics"]["resumed_from"]
    assert f"Stopped after step {step}." in result.err


def test_a_pod_has_a_process_for_each_gpu(project):
    config = read_config(project.set(platform={"image": "i", "gpus": 4, "stages": {"train-reward": {"gpus": 2}}}).file)
    cluster, local = Execution(config, "cluster"), Execution(config, "local")
    local.begin(config, processes=1)
    assert [process_count(cluster, stage) for stage in ("train-reward", "tune-policy", "evaluate")] == [2, 4, 1]
    assert process_count(local, "tune-policy") == 1
