import contextlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from tests.backends.argo import Workflow, by_name
from tests.gate import reviews
from tests.project import ended, pairs, spawn, trimtab
from trimtab.backends.argo.submit import outcome_of
from trimtab.config.reading import read_config
from trimtab.store.storage import storage_for

AWKWARD = """{prompt} {{workflow.uid}} {{$.inputs}} $(HOME) "it's" \\ é🙂\n"""


def compiled(project):
    result = project("compile", "--target", "argo", "-o", project.folder / "argo.yaml", "--upload", "--json")
    return next(yaml.safe_load_all(Path(result.json["file"]).read_text()))["spec"]


def as_process(command, folder):
    assert command[0] == "trimtab" and not list(folder.iterdir())
    result = ended(spawn(*command[1:], cwd=folder, environment={"HOME": "/nonexistent", "TMPDIR": str(folder)}))
    assert result.status == 0, result.err
    return True


def in_process(command, folder):
    with contextlib.chdir(folder):
        return trimtab(*command[1:]).status == 0


def as_pod(command, folder):
    """All stages start alike, so only the first and the last pay for a process of their own."""
    is_plain = not {"train-reward", "normalize", "tune-policy", "evaluate"}.isdisjoint(command[:4])
    return (in_process if is_plain else as_process)(command, folder)


def pretending(command, folder):
    (folder / "outputs").mkdir()
    for name in ("uri", "pending", "verdict", "outcome"):
        (folder / "outputs" / name).write_text("true")
    return True


@pytest.mark.slow
def test_the_templates_command_lines_end_in_a_promoted_model(remote, models):
    remote.set(model=str(reviews.fluent(models(), remote.folder / "base")), generation__max_new_tokens=24)
    remote.set(data={"preferences": remote.write("pairs.jsonl", reviews.rows(400))}, reward={"learning_rate": 0.003})
    remote.set(evaluate__judge=None, policy__learning_rate=0.002)
    workflow = Workflow(compiled(remote), as_pod)
    assert workflow.run() and len(workflow.started) == 8
    [run] = remote.runs()
    assert run.data.metrics["promote/promoted"], run.data.tags["trimtab.reasons"]
    assert remote.mlflow.get_model_version_by_alias(remote.config["name"], "champion").run_id == run.info.run_id
    assert run.info.status == "FINISHED" and workflow.outputs["verdict"].startswith(
        "Version 1 was promoted. The referee"
    )
    assert json.loads(workflow.outputs["outcome"])["run_id"] == run.info.run_id
    assert run.data.tags["trimtab.orchestrator_run"] == workflow.globals["workflow.uid"]


@pytest.mark.slow
def test_each_firing_reads_todays_data_and_an_idle_one_starts_no_stage(remote, bucket):
    def deliver(day):
        rows = "".join(json.dumps(row) + "\n" for row in pairs(40, seed=day))
        storage_for(bucket).write(f"{bucket}/data/{day}.jsonl", rows.encode())

    def with_a_delivery_in_mid_run(command, folder):
        if "tokenize" in command[:4]:
            deliver(2)
        return in_process(command, folder)

    deliver(1)
    remote.set(data={"prompts": f"{bucket}/data/*.jsonl", "prompt_template": AWKWARD}, policy__steps=2, promote=None)
    spec = compiled(remote)
    firings = [Workflow(spec, launch) for launch in (with_a_delivery_in_mid_run, in_process, in_process)]
    assert all(firing.run() for firing in firings) and firings[-1].started == ["start", "finish"]
    assert [run.data.metrics["data/prompts/rows"] for run in remote.runs()] == [40, 80, 80]
    assert remote.runs()[0].data.params["data.prompt_template"] == AWKWARD


@pytest.mark.slow
def test_overrides_a_lost_pod_and_the_webhook(remote, monkeypatch):
    heard = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    def losing_a_pod(command, folder):
        return "evaluate" not in command[:4] and in_process(command, folder)

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("TRIMTAB_WEBHOOK", f"http://127.0.0.1:{server.server_port}")
        spec = compiled(remote)
        assert not Workflow(spec, losing_a_pod, overrides='{"policy.steps": 1}').run()
        assert not Workflow(spec, in_process, overrides='{"promote": null}').run()
        assert not Workflow(spec, in_process, overrides='{"platform.gpus": 1}').run()
        config = json.dumps(remote.config | {"store": "s3://no-such-bucket"})
        outputs = [f"--{name}={remote.folder / name}" for name in ("report", "metrics", "executor-output")]
        assert trimtab("step", "finish", "--config", config, "--execution", "lost", *outputs).status == 2
        server.shutdown()
    assert heard.pop()["verdict"] == "Failed in finish"
    assert [outcome["verdict"] for outcome in heard] == ["Failed in evaluate", "Failed in start", "Failed in start"]
    assert heard[0]["stages"]["tune-policy"]["metrics"]["steps"] == 1
    assert "add or remove promote" in heard[1]["reasons"][0] and "platform is fixed" in heard[2]["reasons"][0]
    assert [run.info.status for run in remote.runs()] == ["FAILED"] * 4


@pytest.mark.parametrize(
    "sets",
    [
        (),
        ("policy.method=ilql", "data.texts=s3://trimtab/texts.txt"),
        ("data={}", "label={scorer: {contains: good}}", "promote=null"),
        ("data={}", "policy={method: dpg, constraints: [{scorer: {contains: good}}]}"),
    ],
)
def test_every_reference_and_variable_resolves(nightly, sets):
    spec = nightly("argo", *sets)[0]["spec"]
    workflow = Workflow(spec, pretending)
    assert workflow.run()
    assert len(workflow.started + workflow.trials) == sum("container" in each for each in spec["templates"])


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("tokenize.Succeeded", "tokenise.Succeeded"),
        ('"template": "comp-evaluate"', '"template": "comp-judge"'),
        ("workflow.uid", "workflow.id"),
        ("tasks.tokenize.outputs", "tasks.promote.outputs"),
    ],
)
def test_that_check_finds_a_broken_reference(nightly, right, wrong):
    spec = json.loads(json.dumps(nightly("argo")[0]["spec"]).replace(right, wrong))
    with pytest.raises(KeyError):
        Workflow(spec, pretending).run()


def test_pods_and_the_schedule(nightly):
    template, cron = nightly("argo", "platform.timezone=Europe/Paris", "platform.shared_memory=5Gi")
    pods = {name: each for name, each in by_name(template["spec"]["templates"]).items() if "retryStrategy" in each}
    light = {name for name, pod in pods.items() if "nvidia.com/gpu" not in pod["container"]["resources"]["limits"]}
    assert light == {"comp-start", "comp-tokenize", "comp-finish"}
    assert not any(pods[name]["tolerations"] for name in light)
    tuning = pods["comp-tune-policy"]
    assert tuning["container"]["resources"]["limits"]["memory"] == "24Gi" and tuning["activeDeadlineSeconds"] == 21600
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "5Gi"}} in tuning["volumes"]
    assert tuning["retryStrategy"]["expression"].endswith("in [-1, 75, 137, 143])")
    assert "not (lastRetry.message contains 'OOMKilled')" in tuning["retryStrategy"]["expression"]
    assert json.loads(tuning["podSpecPatch"])["terminationGracePeriodSeconds"] >= 300
    assert template["spec"]["ttlStrategy"] and template["spec"]["activeDeadlineSeconds"] > 4 * 21600
    assert (cron["spec"]["schedules"], cron["spec"]["timezone"]) == (["0 2 * * *"], "Europe/Paris")
    assert cron["spec"]["concurrencyPolicy"] == "Forbid" and template["spec"]["synchronization"]["mutexes"]


def test_env_and_disk_reach_the_pods(nightly):
    sets = (
        "platform.env={A: 1, B: $(HOME)}",
        "platform.stages.tokenize={env: {A: own}, disk: 9Gi}",
        "platform.disk=1Gi",
    )
    spec, seen = nightly("argo", *sets)[0]["spec"], {}

    def noting(command, folder):
        seen[command[3] if command[2] == "stage" else command[2]] = os.environ["A"], os.environ["B"]
        return pretending(command, folder)

    assert Workflow(spec, noting).run() and (seen["start"], seen["tokenize"]) == (("1", "$(HOME)"), ("own", "$(HOME)"))
    disks = [by_name(spec["templates"])[f"comp-{step}"]["container"]["resources"] for step in ("start", "tokenize")]
    assert [each["requests"]["ephemeral-storage"] for each in disks] == ["1Gi", "9Gi"]


@pytest.mark.parametrize("env", [{"HF_TOKEN": "x"}, {"MY_API_KEY": "x"}, {"PROXY": "http://me:x@host"}, {"A": "{{x}}"}])
def test_env_holds_no_credential_and_no_template(project, env):
    project.set(platform={"image": "image", "env": env})("validate").refused(*env, "platform.secret")


def test_each_new_demand_and_image_gets_a_trial_first(nightly):
    spec = nightly("argo", "platform.stages.evaluate={image: other, pending_timeout: 2m}")[0]["spec"]
    workflow, made = Workflow(spec, pretending), by_name(spec["templates"])
    assert workflow.run()
    tried = ["schedule-start", "schedule-train-reward", "schedule-tune-policy", "pull-evaluate", "schedule-finish"]
    assert workflow.trials == [f"{name}-pod" for name in tried]
    trial, step = made["schedule-tune-policy-pod"], made["comp-tune-policy"]
    assert (trial["container"]["resources"], trial["tolerations"]) == (
        step["container"]["resources"],
        step["tolerations"],
    )
    assert "'120s'" in made["pull-evaluate-pod"]["timeout"]
    assert spec["podGC"]["labelSelector"]["matchLabels"] == trial["metadata"]["labels"]


def test_the_exit_handler_uses_no_dag_since_argo_stop_would_fail_it(nightly):
    made, waiting = by_name(nightly("argo")[0]["spec"]["templates"]), ["on-exit"]
    for name in waiting:
        assert "dag" not in made[name]
        waiting += [step["template"] for group in made[name].get("steps", []) for step in group]
    assert "comp-finish" in waiting


def test_overrides_that_arrive_at_run_time_stay_text(nightly):
    overrides, commands = '{"data.prompt_template": "{prompt} $(AWS_SECRET_ACCESS_KEY) $$"}', []
    spec = nightly("argo")[0]["spec"]
    Workflow(spec, lambda *pod: commands.append(pod[0]) or pretending(*pod), overrides=overrides).run()
    assert overrides in commands[0]


@pytest.mark.slow
def test_a_failed_nodes_message_reaches_mlflow_as_text(remote):
    message = "Evicted: {{workflow.uid}} $(AWS_SECRET_ACCESS_KEY)"
    failed = {"displayName": "tokenize(3)", "templateName": "comp-tokenize", "message": message, "finishedAt": None}
    workflow = Workflow(compiled(remote), lambda *pod: "tokenize" not in pod[0][:4] and in_process(*pod))
    assert not workflow.run(failures=[failed])
    assert message in remote.runs()[0].data.tags["trimtab.reasons"] and message in workflow.outputs["verdict"]


@pytest.mark.slow
def test_the_next_start_closes_a_run_that_was_terminated(remote):
    spec = compiled(remote)
    for _ in range(2):
        Workflow(spec, lambda *pod: pod[0][2] == "start" and in_process(*pod)).terminate()
    assert [run.info.status for run in remote.runs()] == ["KILLED", "RUNNING"]
    assert "terminated" in remote.runs()[0].data.tags["trimtab.reasons"]


def test_the_image_is_named_though_argo_has_forgotten_why_no_pod_started(project):
    pod = {"type": "Pod", "displayName": "schedule-start-pod", "startedAt": "", "phase": "Pending"}
    workflow = {
        "metadata": {"uid": "one"},
        "spec": {},
        "status": {"nodes": {"a": pod | {"message": "PodInitializing"}}},
    }
    outcome = outcome_of(read_config(project.set(platform={"image": "absent:none"}).file), workflow)
    assert outcome["status"] == "FAILED" and "can pull absent:none" in outcome["reasons"][0]
