import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from trimtab.errors import InputError, Stopped, TransientError
from trimtab.tracking.server import artifacts_at, connect, explained


def test_a_database_whose_creation_is_cut_short_is_not_left_behind(tmp_path, monkeypatch):
    file = tmp_path / "mlflow.db"

    def killed_after_the_first_tables(engine):
        assert not file.exists(), "a kill would leave this file"
        raise Stopped

    monkeypatch.setattr("mlflow.store.db.utils._upgrade_db", killed_after_the_first_tables)
    with pytest.raises(Stopped):
        connect(f"sqlite:///{file}")
    assert not list(tmp_path.iterdir())


def test_a_half_made_database_is_named_with_its_remedy(project):
    with closing(sqlite3.connect(project.folder / "half.db")) as half:
        half.execute("CREATE TABLE latest_metrics (key TEXT)")  # a migration's table, without its record
    project.set(tracking_uri="sqlite:///half.db", promote={})("run").refused("half.db is half made", "Move the file")


def test_a_deleted_experiment_is_explained_and_troubles_no_other_name(project):
    words = ("run", "--until", "tokenize")
    assert project(*words).status == 0
    project.mlflow.delete_experiment(project.mlflow.get_experiment_by_name(project.config["name"]).experiment_id)
    project(*words, "--set", "promote={}").refused("deleted", "Restore it", "rename it")
    project("doctor").refused("FAILED mlflow", "Restore it", "rename it")
    other = project(*words, "--set", f"name={project.config['name']}-2")
    assert other.status == 0 and "deleted" not in other.err


@pytest.mark.parametrize(
    ("status", "fault", "words"),
    [(403, InputError, "login"), (413, InputError, "size"), (408, TransientError, "answer")],
)
def test_a_refused_upload_is_not_taken_for_an_outage(tmp_path, status, fault, words):
    class Proxy(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(status)

    (file := tmp_path / "weights").write_text("0")
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(fault, match=words), explained(url):
            artifacts_at(f"{url}/api/2.0/mlflow-artifacts/artifacts/run", url).log_artifact(file)
        server.shutdown()


def test_databricks_is_refused_at_once(project):
    project.set(tracking_uri="databricks://profile")("validate").refused("tracking_uri", "not supported")
