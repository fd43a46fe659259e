import sqlite3
from contextlib import closing

import pytest

from trimtab.errors import Stopped
from trimtab.tracking.server import connect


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
