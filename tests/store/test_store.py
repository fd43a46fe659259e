"""The store, as a folder and on a real S3 server."""

import http.client
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.project import pairs, trimtab
from trimtab.errors import InputError, TransientError
from trimtab.runtime.checkpoints import StoredCheckpoints
from trimtab.store.artifacts import Artifact, Manifest, Store
from trimtab.store.storage import storage_for
from trimtab.tracking.history import History


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return Store(str(tmp_path / "store") if request.param == "folder" else request.getfixturevalue("bucket") + "/store")


def publish(store, folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return store.publish(folder, Manifest("tokenize", "key"))


def test_racing_runs_agree_on_one_whole_artifact(store, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        made = list(pool.map(lambda n: publish(store, tmp_path / str(n), {"a": bytes([n]), "b": bytes([n])}), range(8)))
    assert {artifact.uri for artifact in made} == {store.find("tokenize", "key").uri}
    folder = made[0].fetch(tmp_path)
    assert (folder / "a").read_bytes() == (folder / "b").read_bytes()
    assert len(store.storage.files(store.root)) == 4, "the losers clean up"
    assert store.storage.size(store.root) == sum(map(len, map(store.storage.read, store.storage.files(store.root))))


def test_an_unfinished_artifact_is_absent(store, tmp_path, monkeypatch):
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(type(store.storage), "write", lambda *_, **__: 1 / 0)
        publish(store, tmp_path / "a", {"a": b"1"})
    assert store.storage.files(store.root) and store.find("tokenize", "key") is None


def test_a_damaged_artifact_is_never_used_and_can_be_rebuilt(store, tmp_path):
    artifact = publish(store, tmp_path / "a", {"a": b"1"})
    store.storage.write(f"{artifact.uri}/a", b"2")
    with pytest.raises(InputError, match=r"damaged: a .* Delete that folder"):
        artifact.fetch(tmp_path)
    store.storage.delete(artifact.uri)
    assert store.find("tokenize", "key") is None
    assert (publish(store, tmp_path / "b", {"a": b"1"}).fetch(tmp_path) / "a").read_bytes() == b"1"


def test_a_later_format_is_refused(store):
    store.storage.write(f"{store.root}/a/.manifest.json", b'{"format": 2}')
    with pytest.raises(InputError, match="Upgrade trimtab"):
        Artifact.at(f"{store.root}/a")


@pytest.mark.parametrize("damage", ["lost", "cut"])
def test_a_broken_checkpoint_is_skipped_for_the_one_before(store, tmp_path, caplog, damage):
    checkpoints = StoredCheckpoints(store, "key", tmp_path, History())
    for step in (1, 2, 4):
        checkpoints.save(step, lambda folder: (folder / "state").write_text("whole"))
        checkpoints.wait()
    assert store.find("checkpoints/key", "1") is None, "old ones are removed"
    state = f"{store.find('checkpoints/key', '4').uri}/state"
    store.storage.delete(state) if damage == "lost" else store.storage.write(state, b"who")
    assert checkpoints.latest()[0] == 2 and "step 4 is not whole" in caplog.text


@pytest.mark.slow
def test_a_thousand_and_one_files(bucket, tmp_path):
    artifact = publish(Store(bucket), tmp_path / "a", {f"{n:04}": b"x" for n in range(1001)})
    assert len(list(artifact.fetch(tmp_path).iterdir())) == 1001


def test_a_multipart_upload_to_a_store_that_refuses_checksum_headers(bucket, minio, aws, tmp_path):
    paths = []

    class Proxy(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward(self):
            paths.append(self.path)
            if any("checksum" in name.lower() or "trailer" in name.lower() for name in self.headers):
                return self.send_error(400)
            upstream = http.client.HTTPConnection(minio.url.removeprefix("http://"))
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            content, headers = answer.read(), dict(answer.getheaders())
            headers.pop("Transfer-Encoding", None)
            self.send_response(answer.status)
            for header in ({"Content-Length": len(content)} | headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_PUT = do_POST = do_HEAD = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        aws(AWS_ENDPOINT_URL=f"http://127.0.0.1:{proxy.server_port}")
        content = os.urandom(20 * 2**20)
        assert (publish(Store(bucket), tmp_path / "a", {"a": content}).fetch(tmp_path) / "a").read_bytes() == content
        proxy.shutdown()
    assert any("partNumber=2" in path for path in paths)


def test_a_missing_bucket_and_refused_credentials_are_status_2(project, bucket, aws):
    project.set(store=f"{bucket}-absent/store")("run").refused("NoSuchBucket")
    aws(AWS_SECRET_ACCESS_KEY="not-the-right-one")
    project.set(store=f"{bucket}/store")("run").refused("credentials")


def test_a_store_that_does_not_answer_is_status_75(project, aws):
    aws(AWS_MAX_ATTEMPTS="2")
    result = project.set(store="s3://bucket/store")("run")
    assert result.status == 75 and "Try again" in result.err


def test_a_run_with_its_model_data_and_store_in_s3_and_an_mlflow_server(project, bucket, mlflow_server, models):
    storage = storage_for(bucket)
    for path in models().iterdir():
        storage.write(f"{bucket}/base/{path.name}", path.read_bytes())
    storage.write(f"{bucket}/data/monday.jsonl", (project.folder / "pairs.jsonl").read_bytes())
    project.set(model=f"{bucket}/base", store=f"{bucket}/store", tracking_uri=mlflow_server.url)
    result = project.set(data__preferences=f"{bucket}/data/*.jsonl").run()
    policy = result["stages"]["tune-policy"]["uri"]
    assert policy.startswith(bucket) and project.mlflow.get_run(result["run_id"]).info.status == "FINISHED"
    assert len(trimtab("generate", policy, f"{bucket}/data/monday.jsonl").lines) == 120
    assert project.rerun() == []

    storage.write(
        f"{bucket}/data/tuesday.jsonl", (project.folder / project.write("new", pairs(5, seed=1))).read_bytes()
    )
    assert project.stages("--until", "tokenize")["tokenize"]["metrics"]["preferences/rows"] == 125


def test_a_failure_to_fetch_credentials_is_transient(aws, tmp_path):
    (settings := tmp_path / "config").write_text("[default]\ncredential_process = false\n")
    aws(AWS_CONFIG_FILE=str(settings), AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    with pytest.raises(TransientError, match="credentials"):
        storage_for("s3://bucket").read("s3://bucket/file")
