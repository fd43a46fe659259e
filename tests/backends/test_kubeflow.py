"""The IR against KFP's own message types, and `submit` against its published API models."""

import json
import re
import threading
from contextlib import nullcontext, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlparse

import kfp_server_api
import pytest
import yaml
from google.protobuf.json_format import ParseDict
from kfp import compiler, components
from kfp.kubernetes.kubernetes_executor_config_pb2 import KubernetesExecutorConfig
from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineSpec, PlatformSpec

from pipelines.reward_only import reward_only
from tests.backends.test_kubeflow_driver import check_as_the_driver_does
from tests.compatibility.engines import run_kfp
from tests.project import ROOT, trimtab
from trimtab.backends.graph import Graph
from trimtab.config.reading import read_config
from trimtab.errors import InputError
from trimtab.operations.cluster_checks import cluster_checks
from trimtab.runtime.parameter import as_parameter
from trimtab.runtime.pod_environment import hidden_from_launcher
from trimtab.runtime.steps import finish_step, stage_step, start_step
from trimtab.stages.catalog import STAGES

MODELS = {"experiments": "Experiment", "runs": "Run", "recurringruns": "RecurringRun"}
IDS = {"experiments": "experiment_id", "runs": "run_id", "recurringruns": "recurring_run_id"}


def check_ir(pipeline, platform):
    ParseDict(pipeline, PipelineSpec())
    ParseDict(platform, PlatformSpec())
    for pod in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values():
        ParseDict(pod, KubernetesExecutorConfig())


def check_model(value, kind):
    if model := getattr(kfp_server_api, kind, None):
        if allowed := getattr(model, "allowable_values", None):
            assert value in allowed
        else:
            kinds = {name: model.openapi_types[key] for key, name in model.attribute_map.items()}
            for name, inner in value.items():
                check_model(inner, kinds[name])
    elif kind in ("str", "bool"):
        assert type(value).__name__ == kind or (kind == "str" and type(value) is int)  # int64 may be either


class Api(BaseHTTPRequestHandler):
    def handle_any(self):
        server = self.server
        kind, identity, verb = re.fullmatch(r"/apis/v2beta1/(\w+)/?(\w*):?(\w*)", urlparse(self.path).path).groups()
        server.logins.add(self.headers["Authorization"])
        stored, answer = server.stored.setdefault(kind, {}), {}
        if verb == "disable":
            stored[identity]["status"] = "DISABLED"
        elif kind == "healthz":
            answer = {"tag_name": server.version}
        elif self.command == "POST":
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            check_model(body, f"V2beta1{MODELS[kind]}")
            if "pipeline_spec" in body:
                check_ir(body["pipeline_spec"]["pipeline_spec"], body["pipeline_spec"]["platform_spec"])
            identity = str(len(stored) and int(max(stored)) + 1)
            answer = stored[identity] = body | {IDS[kind]: identity}
            if kind == "runs":
                server.play(answer)
        elif identity:
            answer = stored[identity] | {"state": server.state}
        elif kind in MODELS:
            answer = {"recurringRuns" if kind == "recurringruns" else kind: list(stored.values())}
        self.send_response(403 if self.headers["Authorization"] == "Bearer wrong" else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = handle_any  # no DELETE, which would take a recurring run's running workflow with it


@pytest.fixture
def api():
    with HTTPServer(("127.0.0.1", 0), Api) as server:
        server.stored, server.logins, server.state, server.version = {}, set(), "SUCCEEDED", "2.15.0"
        server.play = lambda run: None  # stands for a run's pods
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def submit(api, *words, token="right"):
    where = ["--host", f"http://127.0.0.1:{api.server_port}", "--namespace", "team", "--token", token]
    return trimtab("submit", ROOT / "pipelines/nightly.yaml", *where, "--json", *words)


def enabled(api):
    return [each for each in api.stored["recurringruns"].values() if each.get("status") != "DISABLED"]


def test_submitting_twice_leaves_one_schedule(api):
    first, second = submit(api).json, submit(api, "--set", "platform.schedule=30 4 * * 1").json
    [schedule] = enabled(api)
    assert second["replaced"] == [first["recurring_run_id"]]
    assert schedule["trigger"]["cron_schedule"]["cron"] == "0 30 4 * * 1" and int(schedule["max_concurrency"]) == 1
    assert api.logins == {"Bearer right"} and api.stored["experiments"]["0"]["namespace"] == "team"


def test_removing_the_schedule_disables_the_recurring_run(api):
    submit(api)
    assert submit(api, "--once").status == 0 and len(enabled(api)) == 1
    assert submit(api, "--set", "platform.schedule=null").status == 0 and not enabled(api)
    assert submit(api).json["replaced"] == []


def test_doctor_checks_the_version(api, project):
    check = cluster_checks(read_config(project.file), f"http://127.0.0.1:{api.server_port}", "team", "right")["engine"]
    assert "2.15.0" in check()
    api.version = "2.14.3"
    with pytest.raises(InputError, match=r"needs 2\.15 or later"):
        check()


@pytest.mark.parametrize(("state", "status"), [("SUCCEEDED", 0), ("FAILED", 1), ("CANCELED", 143)])
def test_one_run_with_an_override_whose_store_is_out_of_reach(api, aws, state, status):
    aws(AWS_MAX_ATTEMPTS="1")
    api.state = state
    ended = submit(api, "--wait", "--override", "policy.steps=3")
    assert ended.status == status and json.loads(ended.out)["state"] == state and "cannot be read" in ended.err
    [run] = api.stored["runs"].values()
    assert json.loads(run["runtime_config"]["parameters"]["overrides"]) == {"policy.steps": 3}


@pytest.mark.slow
def test_waiting_gives_the_runs_own_result_and_closes_a_run_that_was_terminated(api, remote, monkeypatch):
    told = []
    monkeypatch.setenv("TRIMTAB_WEBHOOK", "http://127.0.0.1:9")
    monkeypatch.setattr("trimtab.runtime.finish.notify", lambda config, outcome: told.append(outcome["status"]))

    def waited(state, *steps):
        def play(run):
            config = run["pipeline_spec"]["pipeline_spec"]["root"]["inputDefinitions"]["parameters"]["config"]
            for step in steps:
                with suppress(InputError):
                    step(config["defaultValue"], run["run_id"])

        api.state, api.play = state, play
        ended = remote("submit", "--host", f"http://127.0.0.1:{api.server_port}", "--upload", "--wait", "--json")
        return ended.status, json.loads(ended.out)

    def tokenize(config, name):
        stage_step("tokenize", config, name, {}, lambda *_: nullcontext())

    status, result = waited("SUCCEEDED", partial(start_step, until="tokenize"), tokenize, finish_step)
    assert (status, result["verdict"], result["champion"]) == (0, "Ran until tokenize", 0)

    status, result = waited("FAILED", start_step)
    assert (status, result["status"]) == (143, "KILLED") and remote.runs()[-1].info.status == "KILLED"
    assert remote("status", "--json").json["runs"][0]["status"] == "KILLED" and told == ["FINISHED", "KILLED"]

    remote.write("prompts.jsonl", "{broken")
    status, result = waited("FAILED", start_step, finish_step)
    assert status == 2 and "prompts.jsonl, line 1" in result["error"] and result["report"].startswith("s3://")
    status, result = waited("FAILED")
    assert status == 1 and "before any step began" in result["error"]


def test_refusals(api):
    submit(api, "--override", "promote=null").refused("add or remove promote")
    submit(api, "--override", "platform.gpus=2").refused("platform is fixed")
    submit(api, "--set", "platform.timezone=Asia/Tokyo").refused("--controller-timezone")
    assert not api.stored
    submit(api, token="wrong").refused("403")


def test_the_model_check_can_fail():
    with pytest.raises(KeyError):
        check_model({"trigger": {"cron": "0 2 * * *"}}, "V2beta1RecurringRun")


def test_a_scorers_own_key_reaches_every_pod_on_both_engines(nightly):
    judge = "evaluate.judge={llm: 'http://judge/v1', model: m, rubric: r, key_env: JUDGE_KEY}"
    pods = nightly("kfp", judge)[1]["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values()
    assert all({"secretKey": "JUDGE_KEY", "envVar": "JUDGE_KEY"} in pod["secretAsEnv"][0]["keyToEnv"] for pod in pods)
    steps = [each for each in nightly("argo", judge)[0]["spec"]["templates"] if "retryStrategy" in each]
    assert len(steps) == len(pods)
    assert all(step["container"]["envFrom"] == [{"secretRef": {"name": "trimtab"}}] for step in steps)


def test_the_ir(nightly):
    pipeline, platform = nightly("kfp", "platform.image_pull_secrets=[registry]", "platform.node_selector={a: b}")
    check_ir(pipeline, platform)
    graph = Graph(pipeline)
    tasks = {name: task for _, name, task in graph.containers()}
    light = {n for n, task in tasks.items() if "accelerator" not in graph.container(graph.component(task))["resources"]}
    assert light == {"start", "tokenize", "finish"} and "label" not in tasks
    assert not any(task["cachingOptions"].get("enableCache") for task in tasks.values())
    assert int(tasks["tune-policy"]["retryPolicy"]["backoffMaxDuration"].rstrip("s")) > 4 * 6 * 3600
    pod = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]["exec-tune-policy"]
    assert pod["emptyDirMounts"][0]["medium"] == "Memory" and pod["secretAsEnv"][0]["secretName"] == "trimtab"


@pytest.mark.parametrize("target", ["kfp", "argo"])
def test_what_cannot_work_on_a_cluster_is_refused(project, target):
    words = ("compile", "--target", target, "-o", project.folder / "out.yaml")
    project(*words).refused("platform section")
    project.set(platform={"image": "image"})(*words).refused("s3://BUCKET", "MLflow server", "pairs.jsonl", "--upload")
    assert not (project.folder / "out.yaml").exists()


def test_components_load():
    loaded = [components.load_component_from_file(str(path)) for path in ROOT.glob("components/*/component.yaml")]
    assert len({component.name for component in loaded}) == len(STAGES) + 2


def test_the_example_of_another_teams_pipeline_runs_as_it_is_shipped(project):
    compiler.Compiler().compile(reward_only, str(file := project.folder / "other.yaml"))
    ir, platform = yaml.safe_load_all(file.read_text())
    check_ir(ir, platform)
    check_as_the_driver_does(ir)
    pods = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values()
    login = {"secretKey": "AWS_ACCESS_KEY_ID", "envVar": hidden_from_launcher("AWS_ACCESS_KEY_ID")}
    assert [login in pod["secretAsEnv"][0]["keyToEnv"] for pod in pods] == [True] * 5

    def launch(_, *words):
        assert trimtab(*words).status == 0

    started = run_kfp(ir, launch, project.folder, config=as_parameter(read_config(project.file).written()))
    [run] = project.runs()
    assert started == ["start", "tokenize", "train-reward", "normalize", "finish"] and run.info.status == "FINISHED"
