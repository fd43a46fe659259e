"""Hub models, against a loopback server that speaks the hub's protocol."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlparse

import pytest
from huggingface_hub import constants

import trimtab
from tests.stages.test_adapters import logits, made_by_peft
from trimtab.config.locations import HubId
from trimtab.data.sources import DataFile, temporary_sources
from trimtab.data.tables import _hub_rows
from trimtab.errors import InputError, TransientError
from trimtab.store.artifacts import Store
from trimtab.store.hashing import digest

NAME = "team/model"


def sha1(content):
    return hashlib.sha1(content).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, urlparse(self.path).path
        found = re.fullmatch(rf"(?:/api/models)?/{NAME}/(resolve|tree|revision)/(\w+)/?(.*)", path)
        commit = found and (list(hub.commits)[-1] if found[2] == "main" else found[2])
        status, headers, body = 200, {"X-Repo-Commit": commit}, b""
        if hub.busy and hub.busy in path:
            status = 429
        elif commit not in hub.commits:
            status = 404
        elif found[1] == "resolve" and found[3] not in hub.commits[commit]:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        elif found[1] == "resolve":
            body = hub.commits[commit][found[3]]
            headers["ETag"] = sha1(body)
        else:
            files = hub.commits[commit].items()
            tree = [{"type": "file", "path": name, "size": len(each), "oid": sha1(each)} for name, each in files]
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name, _ in files]}
            body = json.dumps(tree if found[1] == "tree" else info).encode()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        files = {path.name: path.read_bytes() for path in models().iterdir()}

        def commit(**changes):
            files.update({name.replace("_", "."): content for name, content in changes.items()})
            server.commits[name := sha1(str(len(server.commits)).encode())] = dict(files)
            return name

        server.commits, server.busy, server.commit = {}, None, commit
        server.first, server.cache, url = (
            commit(README_md=b"first"),
            tmp_path / "cache",
            f"http://127.0.0.1:{server.server_port}",
        )
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(server.cache)}
        for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: 0}))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def pin(folder, source=NAME):
    with temporary_sources("") as sources:
        sources.store = Store(str(folder / "store"))
        return sources.pin("model", source)


def test_a_readme_edit_trains_nothing_and_new_weights_do(hub, project, models):
    assert project.set(model=NAME).rerun("--until", "train-reward") == ["tokenize", "train-reward"]
    hub.commit(README_md=b"second")
    assert project.rerun("--until", "train-reward") == []
    hub.commit(model_safetensors=(models(seed=1) / "model.safetensors").read_bytes())
    assert "train-reward" in project.rerun("--until", "train-reward")
    assert project.set(model=f"{NAME}@{hub.first}").rerun("--until", "train-reward") == []


def test_the_digest_is_the_first_releases_and_holds_offline(hub, tmp_path, monkeypatch):
    assert pin(tmp_path).digest == digest([NAME, hub.first])
    edited = hub.commit(README_md=b"second")
    assert (pin(tmp_path).digest, pin(tmp_path).revision) == (digest([NAME, hub.first]), edited)
    with temporary_sources("") as sources:
        sources.model(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert pin(tmp_path).digest == digest([NAME, hub.first])
    assert pin(tmp_path / "another").digest == digest([NAME, edited])


def test_an_adapter_on_the_hub_is_joined_with_the_commit_of_its_base(hub, models, tmp_path):
    theirs = made_by_peft(models(), tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_bytes())
    config |= {"base_model_name_or_path": NAME, "revision": hub.first}
    weights = (tmp_path / "adapter/adapter_model.safetensors").read_bytes()
    hub.commits[sha1(b"adapter")] = {
        "adapter_config.json": json.dumps(config).encode(),
        "adapter_model.safetensors": weights,
    }
    assert pin(tmp_path).revision == sha1(b"adapter")
    assert logits(trimtab.load(NAME).model).allclose(logits(theirs), atol=1e-4)
    with temporary_sources("") as sources:
        assert sources.as_base(f"{NAME}@{hub.first}") == (NAME, hub.first, None)


def test_an_unknown_revision_is_bad_input(hub, tmp_path):
    with pytest.raises(InputError, match="@revision"):
        pin(tmp_path, f"{NAME}@absent")


@pytest.mark.parametrize("busy", ["/api/", "model.safetensors", "/"])
def test_429_is_a_passing_fault(hub, busy):
    with temporary_sources("") as sources:
        sources.pin("model", NAME)  # it leaves config.json in the cache
        hub.busy = busy
        with pytest.raises(TransientError):
            sources.model(NAME)
        hub.busy = None
        assert (sources.model(NAME) / "model.safetensors").exists()


def test_429_does_not_pass_for_a_readme_edit_or_a_missing_tokenizer(hub, tmp_path):
    hub.busy = "/api/"
    with pytest.raises(TransientError):
        pin(tmp_path)
    with temporary_sources("") as sources, pytest.raises(TransientError):
        sources.model(NAME, weights=False)


def test_a_model_with_only_pickles_is_still_refused(hub):
    files = hub.commits[hub.first]
    files["pytorch_model.bin"] = files.pop("model.safetensors")
    with temporary_sources("") as sources, pytest.raises(InputError, match="allow_pickle"):
        sources.model(NAME)


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("gpt2", ("gpt2", None, None, None)),
        ("a/b.1@refs/pr/2", ("a/b.1", "refs/pr/2", None, None)),
        ("a/b:test", ("a/b", None, None, "test")),
        ("a/b@v1.0:en-US:test", ("a/b", "v1.0", "en-US", "test")),
    ],
)
def test_hub_ids(source, parts):
    assert HubId.parse(source) == parts


def test_a_data_sets_configuration_is_loaded(tmp_path, monkeypatch):
    """`datasets` reads a folder with a data set's layout as it reads the hub's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "team/data").mkdir(parents=True)
    configs = [{"config_name": name, "data_files": [{"split": "test", "path": f"{name}.jsonl"}]} for name in "ab"]
    (folder / "README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")
    for name in "ab":
        (folder / f"{name}.jsonl").write_text(json.dumps({"prompt": name}))
    assert list(_hub_rows(DataFile("team/data:b:test", None))) == [{"prompt": "b"}]
    with pytest.raises(InputError, match="configuration"):
        _hub_rows(DataFile("team/data:c:test", None))
