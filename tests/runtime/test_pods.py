"""What a step does in a pod: it names its failure, and keeps the run's status true across attempts."""

import contextlib
import json

import pytest
import torch

from tests.project import trimtab
from trimtab import cli
from trimtab.config.platform import Platform
from trimtab.errors import Stopped
from trimtab.runtime.faults import Failure
from trimtab.runtime.outcome import cause
from trimtab.runtime.steps import finish_step
from trimtab.runtime.workflow import Workflow

STOPPING = """
import json, os, pathlib, signal, time

def vowels(prompts, responses):
    here = pathlib.Path(__file__).parent
    if (here / "stop").exists():
        (here / "stop").unlink()
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(1000)
    if (here / "watch").exists():
        from trimtab.tracking.server import connect
        uri, run_id = json.loads((here / "watch").read_text())
        run = connect(uri).get_run(run_id)
        (here / "during-the-retry").write_text(f"{run.info.status} {run.data.tags.get('trimtab.verdict')}")
    return [len(text) for text in responses]
"""


def step(project, *words):
    """Run a component's command line. Its output is in the file `out`."""
    outputs = {"start": ["--pending=out"], "stage": ["--uri=out"], "finish": ["--report=report", "--metrics=metrics"]}
    with contextlib.chdir(project.folder):
        return trimtab("step", *words, "--config", json.dumps(project.config), "--execution=pod", *outputs[words[0]])


def test_a_stopped_pod_closes_the_run_and_a_retry_opens_it_again(project):
    project.scored_by().write("scorers.py", STOPPING)
    assert step(project, "start", "--until=normalize").status == step(project, "stage", "tokenize").status == 0
    normalize = ("stage", "normalize", "tokenize", (project.folder / "out").read_text())
    project.write("stop", "")
    assert step(project, *normalize).status == 143
    [run] = project.runs()
    assert run.info.status == "KILLED" and "terminated" in run.data.tags["trimtab.reasons"]

    project.write("watch", json.dumps([project.config["tracking_uri"], run.info.run_id]))
    assert step(project, *normalize).status == 0
    assert (project.folder / "during-the-retry").read_text() == "RUNNING None"
    assert step(project, "finish").out == "Ran until normalize.\n"
    [run] = project.runs()
    assert run.info.status == "FINISHED" and "trimtab.reasons" not in run.data.tags


def test_a_pod_that_stops_after_the_exit_handler_leaves_its_account(project, monkeypatch):
    def outlast_it(*_):
        finish_step(json.dumps(project.config), "pod")
        raise Stopped("Stopped after step 3.")

    assert step(project, "start", "--until=tokenize").status == 0
    monkeypatch.setattr("trimtab.runtime.steps.run_stage", outlast_it)
    assert step(project, "stage", "tokenize").status == 143
    assert "without a word" in project.runs()[0].data.tags["trimtab.reasons"]


def test_status_closes_a_terminated_run_and_the_first_command_with_its_webhook_calls_that(project, monkeypatch):
    told, ended = [], []
    monkeypatch.setattr("trimtab.runtime.finish.notify", lambda config, outcome: told.append(outcome["status"]))
    monkeypatch.setattr(Workflow, "own", lambda: Workflow("cluster", "team", "nightly"))
    monkeypatch.setattr(Workflow, "is_over", lambda _: bool(ended))
    monkeypatch.setenv("TRIMTAB_WEBHOOK", "http://127.0.0.1:9")

    def seen():
        return project("status", "--json").json["runs"][-1]["status"], project.runs()[0].info.status, told

    assert step(project, "start", "--until=tokenize").status == 0
    assert seen() == ("RUNNING", "RUNNING", [])
    ended.append(True)
    with monkeypatch.context() as laptop:
        laptop.delenv("TRIMTAB_WEBHOOK")
        assert seen() == ("KILLED", "KILLED", [])
    assert project("run", "--until", "tokenize").status == 0
    assert seen() == seen() == ("KILLED", "KILLED", ["FINISHED", "KILLED"])
    assert not [path for path in (project.folder / "trimtab-store/open").rglob("*") if path.is_file()]


def test_a_run_that_is_retried_after_its_exit_handler_ends_true(project):
    assert step(project, "start", "--until=tokenize").status == 0
    assert "Failed in tokenize" in step(project, "finish").out
    assert step(project, "stage", "tokenize").status == 0 and project.runs()[0].info.status == "RUNNING"
    assert step(project, "finish").status == 0 and project.runs()[0].info.status == "FINISHED"


def test_a_failures_message_goes_to_the_termination_log_without_secrets(project, monkeypatch):
    monkeypatch.setattr(cli, "TERMINATION_LOG", log := project.folder / project.write("termination-log", ""))
    monkeypatch.setenv("HF_TOKEN", "planted-token")
    step(project.set(data__preferences="planted-token.jsonl"), "start").refused("no data file")
    assert "***.jsonl: no data file is there" in log.read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a computer whose torch can use no GPU")
def test_a_pod_that_cannot_use_its_gpu_fails_at_once(project, monkeypatch):
    monkeypatch.setenv("TRIMTAB_GPUS", "1")
    step(project, "stage", "tokenize").refused("was given 1 GPU", "cannot use")
    assert not (project.folder / "trimtab-store/tokenize").exists()


def node(name, message, template="comp-evaluate"):
    return {"displayName": name, "templateName": template, "message": message}


OWN = Failure("evaluate", "its own words", 2)
STOPPED = Failure("evaluate", "told to stop", 143)


@pytest.mark.parametrize(
    ("own", "nodes", "words", "status"),
    [
        (None, [node("evaluate(0)", "main: OOMKilled (exit code 137)")], "ran out of memory", 1),
        (OWN, [node("evaluate(0)", "OOMKilled"), node("evaluate(1)", "Error (exit code 2)")], "its own words", 2),
        (OWN, [node("evaluate(0)", "main: Error (exit code 2): deadline.jsonl is bad")], "its own words", 2),
        (OWN, [node("evaluate(0)", "main: Error (exit code 2): shutdown with strategy OOMKilled")], "its own", 2),
        (STOPPED, [node("evaluate(3)", "Pod was active longer than the specified deadline")], "ran out of time", 1),
        (None, [node("evaluate(0)", "workflow shutdown with strategy:  Stop")], "stopped by hand", 143),
        (None, [node("evaluate(3)", "pod deleted"), node("normalize(0)", "OOMKilled")], "pod deleted", 1),
        (None, [node("schedule-evaluate", "", "schedule-evaluate")], "could not be scheduled", 1),
        (None, [node("pull-evaluate", "", "pull-evaluate")], "image ours could not be pulled", 1),
    ],
)
def test_argos_failed_nodes_name_the_cause(own, nodes, words, status):
    failure = cause("evaluate", own, nodes, Platform(image="ours"))
    assert words in failure.message and failure.exit_status == status
