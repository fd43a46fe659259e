"""Hub models and data sets, against a loopback server that speaks the hub's protocol."""

import hashlib
import io
import json
import re
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlparse

import pytest
from huggingface_hub import constants

import trimtab
from tests.data.files import FORMATS, json_lines
from tests.data.test_containers import ROWS
from tests.models.test_policy_files import saved
from tests.stages.test_adapters import logits, made_by_peft
from trimtab.config.locations import HubId
from trimtab.data.sources import temporary_sources
from trimtab.data.tables import read_rows
from trimtab.errors import InputError, TransientError
from trimtab.store.artifacts import Store
from trimtab.store.hashing import digest

NAME = "team/model"


def sha1(content):
    return hashlib.sha1(content).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, urlparse(self.path).path
        found = re.fullmatch(rf"(?:/api)?(?:/models|/datasets)?/{NAME}(?:/(resolve|tree|revision)/(\w+)/?(.*))?", path)
        verb, revision, name = found.groups() if found else (None, "absent", "")
        commit = list(hub.commits)[-1] if revision in ("main", None) else revision
        status, headers, body, files = 200, {"X-Repo-Commit": commit}, b"", hub.commits.get(commit, {})
        hub.asked.append(f"{self.command} {self.path}")
        if (hub.busy and hub.busy in path) or hub.busy_with == hub.asked[-1]:
            status = hub.busy_status
        elif commit not in hub.commits:
            status = 404
        elif verb == "resolve" and hub.gated and name != "README.md":
            status, headers["X-Error-Code"] = hub.gated, "GatedRepo"
        elif verb == "resolve" and name not in files:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        elif verb == "resolve":
            body, headers["ETag"] = files[name], sha1(files[name])
        else:
            tree = [
                {"type": "file", "path": name, "size": len(each), "oid": sha1(each)} for name, each in files.items()
            ]
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            body = json.dumps(tree if verb == "tree" else info).encode()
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
        server.asked, server.busy_with, server.busy_status, server.gated = [], None, 429, None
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
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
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


def test_a_tuned_models_heads_come_with_it(hub, models, tmp_path):
    policy = saved(models(), "ppo", tmp_path / "tuned")
    hub.commits[sha1(b"tuned")] = {path.name: path.read_bytes() for path in (tmp_path / "tuned").iterdir()}
    assert trimtab.load(NAME).policy.value_head.weight.equal(policy.value_head.weight)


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


@pytest.fixture
def data_set(hub, tmp_path, monkeypatch):
    """`data_set(files)` makes a commit that holds just those."""
    for name in ("DOWNLOADED_DATASETS_PATH", "EXTRACTED_DATASETS_PATH"):
        monkeypatch.setattr(f"datasets.config.{name}", tmp_path / name)

    def commit(files, *configs):
        card = {"README.md": f"---\n{json.dumps({'configs': configs})}\n---\n".encode()} if configs else {}
        hub.commits[sha1(str(len(hub.commits)).encode())] = files | card

    return commit


def rows(source=NAME):
    with temporary_sources("") as sources:
        return [row.cells for row in read_rows(sources.data(source), {"prompt"})]


def zipped(content):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("rows.jsonl", content)
    return packed.getvalue()


def test_a_data_sets_configuration_is_loaded(data_set):
    configs = [{"config_name": name, "data_files": [{"split": "test", "path": f"{name}.jsonl"}]} for name in "ab"]
    data_set({f"{name}.jsonl": json_lines([{"prompt": name}]) for name in "ab"}, *configs)
    assert rows(f"{NAME}:b:test") == [{"prompt": "b"}]
    with pytest.raises(InputError, match="configuration"):
        rows(f"{NAME}:c:test")
    with pytest.raises(InputError, match="no train split, only test"):
        rows(f"{NAME}:b:train")


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json.gz", "table.parquet", "saved.arrow"])
def test_a_data_set_gives_the_rows_that_were_written(data_set, name):
    data_set({f"data/train-{name}": FORMATS[name](ROWS), f"data/test-{name}": FORMATS[name](ROWS[:1])})
    assert json.dumps(rows()) == json.dumps(ROWS)


def test_the_cells_of_a_data_sets_csv_file_stay_text(data_set):
    data_set({"train.csv": b"prompt,answer\nNA,007\ntrue,1.50\n"})
    assert rows() == [{"prompt": "NA", "answer": "007"}, {"prompt": "true", "answer": "1.50"}]


def test_what_only_datasets_can_read_is_still_read(data_set):
    data_set({"train.zip": zipped(json_lines([{"prompt": "a"}]))})
    assert rows() == [{"prompt": "a"}]
    config = {"config_name": "default", "data_files": "all.json", "field": "data"}
    data_set({"all.json": json.dumps({"version": 1, "data": [{"prompt": "b"}]}).encode()}, config)
    assert rows() == [{"prompt": "b"}]


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("has_card", [True, False])
def test_whichever_request_fails_a_data_set_is_whole_and_current_or_a_passing_fault(hub, data_set, status, has_card):
    def commit(word):
        files = {f"data/train-{n}.jsonl": json_lines([{"prompt": f"{word} {n}"}]) for n in (1, 2)}
        card = [{"config_name": "default", "data_files": list(files)}] * has_card
        data_set(files | {"data/test.jsonl": json_lines([{"prompt": "held out"}])}, *card)
        return list(hub.commits)[-1], [{"prompt": f"{word} {n}"} for n in (1, 2)]

    old, expected = commit("old")
    assert rows() == expected
    faults, hub.busy_status = 0, status
    for number, request in enumerate(dict.fromkeys(hub.asked)):
        new, expected = commit(number)
        hub.busy_with = request.replace(old, new)
        try:
            assert rows() == expected, request
        except TransientError:
            faults += 1
    assert faults >= 4


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_data_set_is_bad_input(hub, data_set, status):
    data_set({"train.jsonl": json_lines([{"prompt": "a"}])}, {"config_name": "default", "data_files": "train.jsonl"})
    hub.gated = status
    with pytest.raises(InputError, match="gated one, set HF_TOKEN"):
        rows()


def test_a_data_set_without_data_is_bad_input(data_set):
    data_set({"notes.md": b"To come"})
    with pytest.raises(InputError, match="data files"):
        rows()
