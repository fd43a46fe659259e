"""A CronWorkflow that fires by itself."""

import json
import os
import subprocess
import sys

from tests.live.cluster import PATIENCE, wait_for
from tests.project import pairs
from trimtab.store.storage import storage_for

IDLE = ["start(0)", "finish(0)"]
DOWNLOAD = """
from huggingface_hub import snapshot_download
print(snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "*.safetensors"]))
"""
LOAD = """
import sys, mlflow
print(mlflow.pyfunc.load_model(f"models:/{sys.argv[1]}@champion").predict(["The food was"])[0])
"""


def python(program, *words, **environment):
    command = [sys.executable, "-c", program, *words]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


def test_it_trains_only_on_new_data_and_its_removal_kills_no_run(live):
    def deliver(rows):
        storage_for(data).write(data, "".join(json.dumps(row) + "\n" for row in rows).encode())

    data = f"s3://trimtab/data/{live.config['name']}/prompts.jsonl"
    deliver(pairs(40))
    assert live.set(data__prompts=data, platform__schedule="* * * * *").submit().json["cron"] == "* * * * *"
    first = live.firing(1).outcome
    assert not first["stages"]["tune-policy"]["cached"]

    second = live.firing(2)
    wait_for(lambda: second.nodes().get("start(0)", {}).get("phase") == "Succeeded")
    deliver(pairs(40) + pairs(40, seed=1))
    assert second.wait()["phase"] == "Succeeded" and second.attempts() == IDLE

    third = live.firing(3)
    third.pod("start(0)")
    manual = live.set(platform__schedule=None).start()
    wait_for(lambda: not live.namespace.get("cronworkflow", live.config["name"]))
    stages = third.outcome["stages"]
    assert stages["tokenize"]["metrics"]["prompts/rows"] > first["stages"]["tokenize"]["metrics"]["prompts/rows"]
    assert not stages["tune-policy"]["cached"] and manual.wait()["phase"] == "Succeeded"


def test_it_takes_distilgpt2_on_real_reviews_to_a_champion(shared, live):
    # Pods may have no way to the hub, so the model is fetched here and uploaded.
    model = python(DOWNLOAD, HF_HUB_OFFLINE="0")
    files = {
        "preferences": "preferences.train.jsonl",
        "validation": "preferences.dev.jsonl",
        "prompts": "prompts.jsonl",
    }
    live.config = {key: live.config[key] for key in ("name", "store", "tracking_uri", "platform")}
    live.set(
        model=model,
        data={role: str(shared / "data/reviews" / name) for role, name in files.items()},
        reward={"min_accuracy": 0.9},
        generation={"max_new_tokens": 20},
        policy={"method": "ppo", "steps": 40},
        monitor={"checks": 2},
        promote={"max_kl": 10, "samples": 128},
        platform__schedule="* * * * *",
        platform__disk="4Gi",
    )
    assert live.submit().status == 0
    first = live.firing(1)
    assert first.wait(4 * PATIENCE)["phase"] == "Succeeded", first.nodes()
    assert first.outcome["verdict"] == "Version 1 was promoted", first.output("verdict")
    second = live.firing(2)
    assert second.outcome["verdict"] == "Version 1 was promoted in an earlier run" and second.attempts() == IDLE
    live.namespace.kubectl("delete", "cronworkflow", live.config["name"], "--cascade=orphan")

    response = python(LOAD, live.config["name"], MLFLOW_TRACKING_URI=live.namespace.forwards["mlflow"].url)
    assert response
    print(first.output("verdict"), first.outcome["stages"]["evaluate"]["metrics"], response, sep="\n")
