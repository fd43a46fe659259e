import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.project import ROOT
from tests.servers import needed
from trimtab.config.reading import read_config
from trimtab.errors import InputError
from trimtab.runtime.execution import Execution
from trimtab.runtime.start import planned
from trimtab.store.storage import storage_for


@pytest.mark.slow
def test_the_bucket_policy_lets_the_pipeline_run_and_no_more(remote, minio, bucket, aws):
    policy = json.loads((ROOT / "infra/bucket-policy.json").read_text().replace(":trimtab", f":{bucket[5:]}"))
    assert policy["Statement"].pop()["Action"] == ["kms:Decrypt", "kms:GenerateDataKey"]  # only Amazon knows these
    remote.write("policy.json", json.dumps(policy))
    storage_for(bucket).upload(remote.folder / "prompts.jsonl", f"{bucket}/data/prompts.jsonl")
    login = f"//{os.environ['AWS_ACCESS_KEY_ID']}:{os.environ['AWS_SECRET_ACCESS_KEY']}@"
    for words in (
        "user add test pipeline pipeline-secret",
        "policy create test least policy.json",
        "policy attach test least --user pipeline",
    ):
        command = [needed("mc"), "--config-dir", "mc", "admin", *words.split()]
        environment = os.environ | {"MC_HOST_test": minio.url.replace("//", login)}
        subprocess.run(command, cwd=remote.folder, env=environment, check=True, capture_output=True)

    aws(AWS_ACCESS_KEY_ID="pipeline", AWS_SECRET_ACCESS_KEY="pipeline-secret")
    remote.set(data__prompts=f"{bucket}/data/*.jsonl", policy__checkpoint_every=4)
    assert remote.stages()["promote"]["metrics"]["promoted"]
    assert storage_for(bucket).write(f"{bucket}/mlflow/1/artifacts/model", b"")
    for key in ("data/prompts.jsonl", "elsewhere/file"):
        with pytest.raises(InputError, match="AccessDenied"):
            storage_for(bucket).write(f"{bucket}/{key}", b"")


def test_doctor_names_each_failure(project, bucket):
    assert all(check["ok"] for check in project("doctor", "--json").json["checks"].values())
    project.set(store="s3://no-such-bucket", tracking_uri="http://127.0.0.1:9", model="./absent")
    project("doctor").refused("FAILED store", "Check the bucket", "FAILED mlflow", "FAILED model", "ok     device")


@pytest.mark.slow
def test_gc_spares_registered_models_and_running_jobs(project):
    def policy(steps, **more):
        return Path(project.set(policy__steps=steps, **more).stages()["tune-policy"]["uri"])

    project.set(seed=41)  # or another test's version, in the same MLflow, could have the same key
    registered, unused, in_use = policy(1, promote={"samples": 8}), policy(2, promote=None), policy(3)
    running = Execution(config := read_config(project.file), "still-running")
    running.begin(config)
    planned(running)

    assert project("gc", "--json").json["unused"] == []
    assert str(unused.parent) in project("gc", "--json", "--older-than", 0).json["unused"] and unused.exists()
    assert project("gc", "--older-than", 0, "--delete").status == 0
    assert (registered.exists(), unused.exists(), in_use.exists()) == (True, False, True)
    assert project.rerun() == []


@pytest.mark.slow
def test_gc_spares_the_reward_model_of_another_run_behind_a_registered_model(project):
    reward = project.stages("--until", "train-reward")["train-reward"]["uri"]
    project.scored_by({"reward_model": reward}, promote={"samples": 8}).run()
    assert project("gc", "--older-than", 0, "--delete").status == 0 and Path(reward).exists()


def test_gc_stops_sparing_a_pods_run_that_is_past_all_its_limits(project):
    project.set(platform={"image": "image", "retries": 0, "timeout": "1h"})
    project.set(data__max_length=47)  # a key that no other test's registered model uses
    tokens = Path(project.stages("--until", "tokenize")["tokenize"]["uri"])
    terminated = Execution(config := read_config(project.file), "terminated")
    terminated.begin(config)
    planned(terminated)
    assert project("gc", "--json", "--older-than", 0).json["unused"] == []
    terminated.write("begun", terminated.begun | {"time": terminated.begun["time"] - 3 * 86400})
    assert project("gc", "--json", "--older-than", 0).json["unused"] == [str(tokens.parent)]
