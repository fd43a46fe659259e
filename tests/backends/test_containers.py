"""The compiled pipeline in real containers. `make container-check` builds the image and runs this."""

import os
import subprocess

import pytest
from kfp import components, local

from trimtab.store.artifacts import Artifact

IMAGE = os.environ.get("TRIMTAB_TEST_IMAGE")
PASSED_ON = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "OMP_NUM_THREADS")
PASSED_ON += ("AWS_EC2_METADATA_DISABLED", "HF_HUB_OFFLINE")

pytestmark = pytest.mark.skipif(not IMAGE, reason="it needs a Docker engine: make container-check")


def test_containers_give_the_results_of_a_local_run(remote):
    remote.set(data__preferences="pairs.jsonl", reward={"learning_rate": 0.003}, evaluate__judge=None)
    file = remote.set(platform__image=IMAGE).folder / "pipeline.yaml"
    assert remote("compile", "--target", "kfp", "-o", file, "--upload").status == 0
    environment = {name: os.environ[name] for name in PASSED_ON}
    runner = local.DockerRunner(network_mode="host", environment=environment, user=f"{os.getuid()}:{os.getgid()}")
    local.init(pipeline_root=str(remote.folder / "root"), runner=runner)
    components.load_component_from_file(str(file))()

    [run] = remote.runs()
    assert run.info.status == "FINISHED" and run.data.metrics["promote/promoted"]
    here = remote.stages("--set", "store=local", "--until", "evaluate")
    for stage in ("train-reward", "tune-policy", "evaluate"):
        assert Artifact.open(run.data.tags[f"trimtab.uri.{stage}"]).digest == Artifact.open(here[stage]["uri"]).digest


def test_the_images_own_user_runs_on_a_read_only_root(remote):
    from trimtab.backends.cluster import cluster_parameter
    from trimtab.config.reading import read_config

    config = cluster_parameter(read_config(remote.file), upload=True)
    command = ["docker", "run", "--rm", "--network=host", "--read-only", "--tmpfs=/tmp", "--cap-drop=ALL"]
    command += [*(f"--env={name}" for name in PASSED_ON), IMAGE, "sh", "-c"]
    script = 'id -u && printf %s "$0" > config.yaml && trimtab run config.yaml'
    result = subprocess.run([*command, script, config], capture_output=True, text=True)
    assert result.stdout.startswith("10001\n") and "Version 1 was promoted" in result.stdout, result.stderr
