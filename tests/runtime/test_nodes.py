"""A stage on several nodes. Local processes stand in for the Job's pods here; tests/live runs real ones."""

import json
import os
import subprocess
import sys
import threading

import pytest
import torch
from kubernetes.client import ApiException, V1Job, V1JobStatus
from safetensors.torch import load_file

from tests.project import ROOT, trimtab
from tests.servers import free_port
from trimtab.backends.cluster import PodPlan
from trimtab.backends.nodes import node_job
from trimtab.config.reading import read_config
from trimtab.distributed.launch import ProcessLost, first_failure, reporting_failure
from trimtab.errors import InputError
from trimtab.runtime import node_job as node_job_module
from trimtab.runtime import nodes, pod_environment
from trimtab.runtime.node_job import NodeJob

SECOND_DIES_ONCE = """
import itertools, os, pathlib, signal

calls = itertools.count()

def vowels(prompts, responses):
    died = pathlib.Path(os.environ["DIED"])
    if os.environ.get("RANK") == "1" and next(calls) == 3 and not died.exists():
        died.touch()
        os.kill(os.getppid(), signal.SIGKILL)
    return [sum(letter in "aeiou" for letter in text) / (1 + len(text)) for text in responses]
"""


class Jobs:
    """The part of Kubernetes' BatchV1Api that node 0 uses. Every Job has the same `status`."""

    def __init__(self, status):
        self.status, self.created, self.exists = status, [], False

    def create_namespaced_job(self, namespace, job, **_):
        assert not self.exists
        self.created.append(job)
        self.exists = True

    def read_namespaced_job(self, name, namespace, **_):
        if not self.exists:
            raise ApiException(404)
        return V1Job(status=self.status)

    def delete_namespaced_job(self, name, namespace, propagation_policy, **_):
        assert propagation_policy == "Background", "its pods would be left running"
        self.read_namespaced_job(name, namespace)
        self.exists = False


class RunningJobs(Jobs):
    """Runs each Job's command as a process."""

    def __init__(self, folder):
        super().__init__(None)
        self.folder, self.pods = folder, []

    def create_namespaced_job(self, namespace, job, **_):
        super().create_namespaced_job(namespace, job)
        [container] = job["spec"]["template"]["spec"]["containers"]
        self.ready = self.folder / f"ready-{len(self.pods)}"
        probed = container["startupProbe"]["exec"]["command"][-1]
        words = [self.ready if word == probed else word for word in container["command"] + container["args"]]
        self.pods.append(
            subprocess.Popen([sys.executable, "-m", *words], env=os.environ | {"JOB_COMPLETION_INDEX": "0"})
        )

    def read_namespaced_job(self, name, namespace, **_):
        if self.exists:
            code = self.pods[-1].poll()
            self.status = V1JobStatus(failed=int(bool(code)), ready=int(self.ready.exists()))
        return super().read_namespaced_job(name, namespace)


@pytest.fixture
def in_pod(project, monkeypatch):
    """Runs the project's tuning as the pod of node 0 does, with the given stand-in for Kubernetes."""
    policy = {"steps": 5, "batch_size": 8, "optimizer": "sgd", "learning_rate": 0.05, "checkpoint_every": 1}
    policy |= {"samples_per_prompt": 4}  # so that each node has a group to score
    project.scored_by(policy=policy | {"fsdp": True}, normalize=False, monitor={"checks": 0})
    project.set(platform={"image": "i", "nodes": 2, "retries": 1, "pending_timeout": 600})
    for name, value in zip(pod_environment.POD_FIELDS, ("pod", "uid", "team", "account", "127.0.0.1"), strict=True):
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(nodes, "FIRST_PORT", free_port())
    monkeypatch.setattr(nodes, "SECONDS_BETWEEN_POLLS", 0.2)
    monkeypatch.chdir(project.folder)

    def run(jobs):
        platform = read_config(project.file).platform
        monkeypatch.setenv(
            pod_environment.NODE_JOB, json.dumps(node_job(PodPlan.of(platform, "tune-policy"), platform))
        )
        monkeypatch.setattr(NodeJob, "in_cluster", lambda name: NodeJob(jobs, name))
        earlier = project.stages("--until", "normalize")
        upstream = [word for stage, result in earlier.items() for word in (stage, result["uri"])]
        options = ("--config", project.file.read_text(), "--execution", "pods", "--uri", "uri")
        return trimtab("step", "stage", "tune-policy", *options, *upstream)

    return run


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="the nodes share this computer")
def test_a_lost_node_restarts_the_group_from_its_checkpoint(project, in_pod, monkeypatch):
    project.write("scorers.py", SECOND_DIES_ONCE)
    for name, value in {
        "DIED": project.folder / "died",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": ROOT / "src",
    }.items():
        monkeypatch.setenv(name, str(value))
    result = in_pod(jobs := RunningJobs(project.folder))
    assert result.status == 0 and "A node was lost" in result.err, result.err
    assert [pod.wait(timeout=300) == 0 for pod in jobs.pods] == [False, True] and not jobs.exists

    two, one = (project.stages("--until", "tune-policy", *more)["tune-policy"] for more in ((), ("--set", "store=one")))
    assert two["cached"] and 0 < two["metrics"]["resumed_from"] < 5
    weights = (load_file(f"{stage['uri']}/model.safetensors") for stage in (two, one))
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)
    assert not any(project.folder.glob("trimtab-store/checkpoints/*/*"))


@pytest.mark.parametrize(
    ("status", "words", "created"),
    [(V1JobStatus(active=1), "pending_timeout", 1), (V1JobStatus(failed=1), "lost in each of 2 attempts", 2)],
)
def test_nodes_that_never_start_end_the_stage_and_leave_no_job(project, in_pod, status, words, created):
    project.set(platform__pending_timeout=1)
    result = in_pod(jobs := Jobs(status))
    assert result.status == 1 and words in result.err, result.err
    assert len(jobs.created) == created and not jobs.exists
    assert jobs.created[0]["metadata"]["ownerReferences"] == [
        {"apiVersion": "v1", "kind": "Pod", "name": "pod", "uid": "uid"}
    ]
    assert jobs.created[0]["spec"]["template"]["spec"]["serviceAccountName"] == "account"


def test_an_error_on_another_node_keeps_its_message_and_is_not_retried(in_pod):
    class Failing(Jobs):
        def create_namespaced_job(self, namespace, job, **_):
            super().create_namespaced_job(namespace, job)
            [folder] = job["spec"]["template"]["spec"]["containers"][0]["args"]
            with pytest.raises(SystemExit), reporting_failure(folder):
                raise InputError("Its driver is too old.")

    in_pod(jobs := Failing(V1JobStatus(failed=1))).refused("Its driver is too old.")
    assert len(jobs.created) == 1


def test_only_the_first_failure_is_kept_and_a_broken_connection_is_a_loss(tmp_path):
    for error in (torch.distributed.DistNetworkError("reset"), InputError("later")):
        with pytest.raises(SystemExit), reporting_failure(str(tmp_path)):
            raise error
    assert isinstance(first_failure(str(tmp_path)), ProcessLost)


def test_a_failed_job_is_lost_once_its_pods_have_ended_or_had_their_time(in_pod, monkeypatch):
    job = NodeJob(jobs := Jobs(None), "name")
    jobs.exists = True

    def is_lost(**status):
        jobs.status = V1JobStatus(**status)
        return job.is_lost()

    assert not is_lost(active=2) and not is_lost(failed=1, terminating=1) and is_lost(failed=2)
    monkeypatch.setattr(node_job_module, "SECONDS_TO_STOP", -1)
    assert is_lost(failed=1, terminating=1)
    assert not is_lost(succeeded=2) and not is_lost(failed=1, terminating=1), "a Job is deleted soon after it succeeds"


def test_ranks_whose_peers_stay_gone_are_killed(monkeypatch):
    monkeypatch.setattr(nodes, "SECONDS_BETWEEN_POLLS", 0.01)
    monkeypatch.setattr(nodes, "SECONDS_TO_END", 0)
    killed = threading.Event()

    class Rank:
        kill = killed.set

    monkeypatch.setattr(nodes.psutil.Process, "children", lambda _: [Rank])
    with nodes._killing_ranks_if(lambda: False):
        assert not killed.wait(0.1)
    with nodes._killing_ranks_if(lambda: True):
        assert killed.wait(60)
