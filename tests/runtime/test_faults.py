"""Signals, outages, bad numbers and secrets."""

import errno
import json
import os
import re
import signal
import time
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import unquote, urlsplit

import pytest
import torch

from tests import servers
from tests.project import SCORERS, ended, spawn
from trimtab.config.reading import read_config
from trimtab.errors import TransientError
from trimtab.methods.ppo.learner import PPO
from trimtab.redaction import without_login
from trimtab.runtime.execution import Execution
from trimtab.store.artifacts import Store
from trimtab.store.storage import LocalStorage, storage_for

OUTAGE_SECONDS = float(os.environ.get("TRIMTAB_OUTAGE_SECONDS", 3))

# While the file `hold` exists, the tenth call waits, so that a test can act in mid-run.
HOLDING = """
import itertools, pathlib, time
calls, here = itertools.count(), pathlib.Path(__file__).parent

def holding(prompts, responses):
    if len(responses) == 8 and next(calls) == 9:
        (here / "holding").touch()
        while (here / "hold").exists():
            time.sleep(0.02)
    return vowels(prompts, responses)
"""


@pytest.fixture
def held(project):
    project.write("scorers.py", SCORERS + HOLDING)
    project.write("hold", "")
    return project.scored_by({"function": "scorers.py:holding"}, policy__steps=20, policy__checkpoint_every=4)


def in_mid_run(project, **options):
    process = spawn("run", project.file, "--json", **options)
    servers.wait_until(lambda: (project.folder / "holding").exists() or process.poll() is not None)
    return process


def go_on(project):
    (project.folder / "hold").unlink()


def weights(result):
    uri = f"{result['stages']['tune-policy']['uri']}/model.safetensors"
    return storage_for(uri).digest(uri)


def undisturbed(project):
    return weights(project.run("--set", "store=undisturbed", "--until", "tune-policy"))


def logged_steps(project, result):
    return [point.step for point in project.mlflow.get_metric_history(result["run_id"], "policy/kl")]


@pytest.mark.slow
def test_sigterm_checkpoints_closes_the_run_and_loses_nothing(held):
    process = in_mid_run(held)
    process.send_signal(signal.SIGTERM)
    go_on(held)
    stopped = ended(process)
    assert stopped.status == 143 and json.loads(stopped.out)["status"] == "KILLED"
    [run] = held.runs()
    assert run.info.status == "KILLED" and run.info.end_time

    resumed = held.run()
    assert resumed["stages"]["tune-policy"]["metrics"]["resumed_from"] == 10
    assert logged_steps(held, resumed) == list(range(1, 21)) and weights(resumed) == undisturbed(held)
    assert not storage_for("/").files(str(held.folder / "trimtab-store/checkpoints"))


@pytest.mark.slow
def test_a_later_run_closes_one_that_was_killed_outright(held):
    process = in_mid_run(held)
    process.kill()
    ended(process)
    go_on(held)
    assert held.stages()["tune-policy"]["metrics"]["resumed_from"] in (4, 8)
    assert [run.info.status for run in held.runs()] == ["KILLED", "FINISHED"]


@pytest.mark.slow
def test_outages_of_s3_and_then_mlflow_change_nothing(held, aws, tmp_path):
    import boto3

    with servers.minio(tmp_path) as s3, servers.mlflow(tmp_path) as mlflow:
        aws(AWS_ENDPOINT_URL=s3.url)
        boto3.Session().client("s3").create_bucket(Bucket="outage")
        held.set(store="s3://outage/store", tracking_uri=mlflow.url)
        process = in_mid_run(held, environment={"TRIMTAB_RETRY_SECONDS": "120"})
        s3.stop()
        go_on(held)
        time.sleep(OUTAGE_SECONDS)
        assert process.poll() is None
        mlflow.stop()
        s3.start()
        time.sleep(OUTAGE_SECONDS)
        mlflow.start()
        result = ended(process).json
        assert held.mlflow.get_run(result["run_id"]).info.status == "FINISHED"
        assert logged_steps(held, result) == list(range(1, 21)) and weights(result) == undisturbed(held)


def test_a_fault_in_publishing_does_not_repeat_the_work(project, monkeypatch):
    folders, publish = [], Store.publish

    def failing_once(store, folder, manifest):
        folders.append(folder)
        if len(folders) == 1:
            raise TransientError("The store does not answer.")
        return publish(store, folder, manifest)

    monkeypatch.setattr(Store, "publish", failing_once)
    monkeypatch.setenv("TRIMTAB_RETRY_SECONDS", "5")
    assert not project.stages("--until", "tokenize")["tokenize"]["cached"]
    assert folders == [folders[0]] * 2


@pytest.mark.slow
def test_a_run_without_mlflow_finishes_and_a_later_run_logs_it(project, tmp_path):
    server = servers.mlflow(tmp_path)
    first = project.scored_by(tracking_uri=server.url)("run", "--json")
    assert first.json["status"] == "FINISHED" and "goes on without MLflow" in first.err
    with server:
        assert project.rerun() == []
        earlier, later = project.runs()
        assert earlier.info.status == "FINISHED" and earlier.data.tags["trimtab.execution"] == first.json["execution"]
        assert earlier.data.metrics["evaluate/kl"] == later.data.metrics["evaluate/kl"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[float('nan')] * len(responses)", "gave nan"),
        ("[float('inf')] * len(responses)", "gave inf"),
        ("[1.0]", "gave 1 scores for 32 responses"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_bad_scorer_is_named(project, body, message):
    project.write("bad.py", f"def score(prompts, responses):\n    print('chatter')\n    return {body}\n")
    result = project.scored_by({"function": "bad.py:score"})("run", "--json")
    result.refused(message)
    assert json.loads(result.out)["verdict"] == "Failed in normalize"


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda self, batch: {"loss": self.policy(batch).logp.sum() * torch.nan}, "not finite. Lower learning_rate"),
        (lambda *_: torch.empty(2**60, dtype=torch.uint8), "Out of memory. Lower micro_batch_tokens"),
        (lambda *_: {}["a bug"], "Traceback"),
    ],
)
def test_a_failure_in_training_publishes_nothing_and_fails_the_run(project, monkeypatch, loss, message):
    monkeypatch.setattr(PPO, "loss", loss)
    result = project.scored_by()("run")
    assert result.status == 1 and message in result.err
    assert not (project.folder / "trimtab-store/tune-policy").exists() and project.runs()[-1].info.status == "FAILED"


def test_a_full_disk_is_explained(project, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalStorage, "upload", full)
    result = project("run")
    assert result.status == 1 and "The disk is full" in result.err


@pytest.mark.slow
def test_secrets_reach_no_log_record_or_file(project, bucket, mlflow_server, monkeypatch):
    planted = {"HF_TOKEN": "hf_planted_token", "MLFLOW_TRACKING_TOKEN": "planted-mlflow-token"}
    for name, value in planted.items():
        monkeypatch.setenv(name, value)
    secrets = [
        *planted.values(),
        "planted-password",
        os.environ["AWS_SECRET_ACCESS_KEY"],
        os.environ["AWS_ACCESS_KEY_ID"],
    ]
    uri = mlflow_server.url.replace("//", "//user:planted-password@")
    project.scored_by(store=f"{bucket}/store", tracking_uri=uri, promote={}, platform={"image": "image"})
    project.write("leaky.py", "import os\ndef score(*_):\n    raise ValueError(os.environ['HF_TOKEN'])\n")
    out = project.folder / "out"

    results = [ended(spawn("run", project.file)), project("run", "--json"), project("doctor")]
    results += [project("compile", "--target", target, "-o", out / target, "--upload") for target in ("kfp", "argo")]
    results += [project("run", "--json", "--set", "reward.scorer.function=leaky.py:score")]
    results += [project("rollback", "--set", "tracking_uri=http://user:planted-password@127.0.0.1:9")]
    assert [result.status for result in results] == [0, 0, 0, 0, 0, 2, 75]

    storage = storage_for(bucket)
    seen = [(result.out + result.err).encode() for result in results] + list(map(storage.read, storage.files(bucket)))
    seen += [
        path.read_bytes()
        for folder in (out, mlflow_server.log.parent)
        for path in Path(folder).rglob("*")
        if path.is_file()
    ]
    assert not [secret for secret in secrets for content in seen if secret.encode() in content]


def test_sigterm_during_a_call_to_a_scorer_is_not_the_scorers_fault(project):
    code = "import os, signal, time\ndef vowels(*_): os.kill(os.getppid(), signal.SIGTERM), time.sleep(1000)"
    project.scored_by().write("scorers.py", code)
    assert project("run").status == 143
    assert project.runs()[-1].info.status == "KILLED"


def test_a_damaged_gain_is_never_used(project):
    file = Path(project.scored_by().stages("--until", "normalize")["normalize"]["uri"], "normalization.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"gain": 7}))
    project("run").refused("is damaged", "normalization.json")


@pytest.mark.parametrize(
    ("uri", "public"),
    [
        ("postgresql://me:a/b@c@db/mlflow", "postgresql://db/mlflow"),
        ("http://me@work.example:a b#c?d@host:5000", "http://host:5000"),
        ("postgresql://db/mlflow?password=a b&x=1", "postgresql://db/mlflow?password=***&x=1"),
        ("http://host:5000/a@b", "http://host:5000/a@b"),
        ("sqlite:////my runs/a@b/mlflow.db", "sqlite:////my runs/a@b/mlflow.db"),
    ],
)
def test_a_login_is_removed_whatever_the_password_holds(uri, public):
    assert without_login(uri) == public


@pytest.mark.parametrize("password", ["planted secret", "planted#secret", "planted?secret/@"])
def test_a_password_with_odd_characters_is_sent_whole_and_never_shown(project, password):
    project.set(tracking_uri=f"http://me:{password}@127.0.0.1:{servers.free_port()}")
    assert unquote(urlsplit(read_config(project.file).tracking_uri).password) == password
    result = project("run", "--until", "tokenize")
    stored = [path.read_bytes() for path in (project.folder / "trimtab-store").rglob("*") if path.is_file()]
    assert result.status == 0 and "goes on without MLflow" in result.err
    assert not [text for text in (*stored, (result.out + result.err).encode()) if re.search(b"planted|secret", text)]


@pytest.mark.parametrize("login", ["key:planted", "key:planted/a b", "planted"])
@pytest.mark.parametrize("key", ["store", "model", "data.preferences", "evaluate.judge.function"])
def test_a_login_in_a_location_is_refused_and_not_quoted(project, key, login):
    result = project("run", "--json", "--set", f"{key}=s3://{login}@bucket/a.py:score")
    result.refused(key, "must hold no login")
    assert "planted" not in result.out + result.err


def test_a_store_that_is_full_at_the_start_fails_the_run_in_words(project, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    result = project("run", "--json")
    assert result.status == 1 and "The disk is full" in result.err and "Traceback" not in result.err
    assert json.loads(result.out)["verdict"] == "Failed in start" and project.runs()[-1].info.status == "FAILED"


def test_a_store_that_cannot_be_written_is_bad_input(project):
    project.set(store="pairs.jsonl/store")("run").refused("Cannot write", "`store`")


def test_the_largest_float_leaves_no_nan_and_does_not_break_the_next_run(project):
    code = "import sys\ndef score(_, texts): return [%s if n %% 2 else len(text) for n, text in enumerate(texts)]"
    project.write("odd.py", code % "-sys.float_info.max")
    part = {"scorer": {"function": "odd.py:score"}}
    project.scored_by({"sum": {"odd": part, "never": {"scorer": {"contains": "\0"}}}})("run").refused("finite")
    project.write("odd.py", code % "None")
    result = project("run", "--json")
    records = [path.read_text() for path in (project.folder / "trimtab-store").rglob("*.json")]
    for text in (result.out, *records):
        json.loads(text, parse_constant=pytest.fail)
    assert [run.info.status for run in project.runs()] == ["FAILED", "FINISHED"]


@pytest.mark.parametrize("left", ["{", '{"format": 1, "stages": {"tokenize": {}}}'])
def test_what_a_dead_run_left_behind_breaks_no_later_run(project, left, monkeypatch):
    monkeypatch.setattr("trimtab.runtime.finish.notify", notify := Mock())
    config = read_config(project.file)
    dead = Execution(config, "dead")
    dead.begin(config, 1)
    dead.open_run()
    Path(dead.folder, "outcome.json").write_text(left)
    assert "dead left broken records" in project("run", "--until", "tokenize").err
    assert [run.info.status for run in project.runs()] == ["FAILED", "FINISHED"] and not dead.others_open()
    assert not storage_for("/").files(f"{config.store}/open")
    assert notify.call_args.args[1]["status"] == "FINISHED"


def test_a_report_that_cannot_be_drawn_still_ends_the_run(project, monkeypatch):
    monkeypatch.setattr("trimtab.runtime.finish.render", lambda *_: 1 / 0)
    result = project.run("--until", "tokenize")
    assert "Ran until tokenize" in Path(result["report"]).read_text() and project.runs()[-1].info.status == "FINISHED"


def test_a_deleted_experiment_is_explained_to_its_own_runs_only(project):
    mlflow, name = project.mlflow, project.config["name"]
    mlflow.delete_experiment(mlflow.create_experiment(name))
    assert "was deleted. Restore it" in project("run", "--until", "tokenize").err
    other = project("run", "--until", "tokenize", "--set", f"name={name}-2")
    assert other.status == 0 and "MLflow" not in other.err
