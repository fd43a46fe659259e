"""A whole run on real vLLM, and training with it in two processes."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.sampling.vllm import worker
from tests.sampling.vllm.test_sampler import WIDE
from trimtab.sampling.builtin import BuiltinSampler
from trimtab.sampling.vllm import engine

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def engine_shut_down():
    yield
    engine.shut_down()


@pytest.mark.skipif(not find_spec("mlflow"), reason="the pipeline's packages are not installed")
def test_every_stage_samples_with_one_engine_and_the_judge_agrees(project, models, monkeypatch, capfd):
    from tests.project import VOWELS

    started, start = [], engine.Engine
    monkeypatch.setattr(engine, "Engine", lambda blueprint: started.append(blueprint) or start(blueprint))
    monkeypatch.delattr(BuiltinSampler, "sample")
    project.learning(steps=20, model=str(models("llama", **WIDE)), generation={"engine": "vllm", "max_new_tokens": 4})
    project.set(label={"scorer": VOWELS, "comparisons": 400}, reward={"learning_rate": 0.002, "epochs": 2})
    project.set(policy__learning_rate=0.002, evaluate__judge=VOWELS, promote={"samples": 64, "max_kl": 100})

    metrics = {name: stage["metrics"] for name, stage in project.stages().items()}
    assert not capfd.readouterr().out, "stdout is for results"
    assert len(started) == 1 and {"label", "normalize"} < set(metrics)
    assert metrics["evaluate"]["judge"] > metrics["evaluate"]["judge_base"] + 0.1
    assert metrics["promote"]["lead_low"] > 0
    gaps = project.mlflow.get_metric_history(project.runs()[0].info.run_id, "policy/sampler_gap")
    assert len(gaps) == 20 and all(0 < gap.value < 2e-3 for gap in gaps)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="each process needs a GPU of its own")
def test_two_processes_with_an_engine_each_train_as_one_does(models, tmp_path):
    folder = models("llama", **WIDE)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", worker.__name__, folder, tmp_path]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'src'}", "GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(torchrun, env=environment, capture_output=True, text=True, timeout=900)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
    for case in worker.CASES:
        torch.testing.assert_close(torch.load(tmp_path / case), worker.trained(folder, case), atol=1e-4, rtol=1e-3)
