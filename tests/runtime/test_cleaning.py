"""`gc` and retention free space, and never what is needed."""

import os
import random
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.stand_ins import WEIGHT_BYTES, WEIGHTS, Nights, copy_of, interrupt
from trimtab.config.reading import read_config
from trimtab.gate import promotion
from trimtab.registry.champion_log import ChampionLog
from trimtab.registry.ledger import Ledger
from trimtab.runtime import cleaning
from trimtab.runtime.cleaning import delete_garbage, find_garbage
from trimtab.store.storage import storage_for
from trimtab.tracking.server import database_file

NIGHTS = int(os.environ.get("TRIMTAB_NIGHTS", 11))
EVERYTHING = ("--older-than", 0, "--delete", "--json")


@pytest.fixture
def nights(project, monkeypatch):
    return Nights(project, monkeypatch)


@pytest.fixture
def other_database(database, tmp_path):
    """Return the URI of a registry that knows only what other tests left in it."""
    return copy_of(database, tmp_path / "other")


def policy_of(result):
    return Path(result["stages"]["tune-policy"]["uri"])


def with_files(nights):
    return [version.number for version in nights.registry.versions() if nights.files_of(version.number).exists()]


def test_gc_refuses_a_registry_that_does_not_know_the_store(other_database, nights):
    champion = policy_of(nights.run(1, "seed=101"))
    for uri in ("sqlite:///mistyped.db", other_database):
        nights.project("gc", *EVERYTHING, f"--set=tracking_uri={uri}").refused("does not know", "Nothing was deleted")
    assert "Check tracking_uri" in nights.project("status", "--set=tracking_uri=sqlite:///mistyped.db").err
    assert champion.exists() and not (nights.project.folder / "mistyped.db").exists()

    nights.run(2, "seed=101", f"tracking_uri={other_database}")
    assert nights.project("gc", *EVERYTHING, f"--set=tracking_uri={other_database}").json["unused"]
    assert champion.exists(), "what was registered elsewhere stays"

    shutil.rmtree(nights.project.folder / "trimtab-store/runs")
    nights.project("gc", *EVERYTHING, "--set=tracking_uri=sqlite:///mistyped.db").refused("does not know")


def test_gc_prints_sizes_and_frees_rejected_versions_only_with_retention(nights):
    champion, rejected, _ = (policy_of(nights.run(strength, "seed=102")) for strength in (3, 2, 1))
    kept = re.search(r"3 registered versions keep (\S+) kB", nights.project("gc", "--older-than", 0, "--delete").out)
    assert 314 <= float(kept[1]) < 324, "three models of 100 kB, with their ledgers"
    assert rejected.exists() and with_files(nights) == [1, 2, 3]

    listed = nights.project.set(retention={})("gc", "--older-than", 0, "--json").json
    assert listed["versions"] == [2] and 2 * WEIGHT_BYTES < listed["bytes"] < 2.5 * WEIGHT_BYTES and rejected.exists()
    assert nights.project("gc", *EVERYTHING).json["sizes"] == listed["sizes"]
    assert champion.exists() and not rejected.parent.exists() and with_files(nights) == [1, 3]
    assert nights.status()["versions"][1]["verdicts"], "its history stays"
    assert nights.gate(2, "seed=102")["version"] == 4, "it can be made again"


@pytest.mark.parametrize("starts", ["after the listing", "after the second look"])
@pytest.mark.parametrize("place", ["folder", "s3"])
def test_a_run_that_starts_during_gc_keeps_its_artifacts(request, nights, monkeypatch, starts, place):
    project = nights.project.set(promote=None, seed=103)
    if place == "s3":
        nights.on_s3(request.getfixturevalue("bucket"))
    first, config = nights.run(1)["stages"]["tune-policy"]["uri"], read_config(project.file)
    garbage = find_garbage(config, 0)
    assert first.rpartition("/")[0] in garbage.folders

    if starts == "after the listing":

        def evaluate(job):
            assert first.rpartition("/")[0] not in delete_garbage(config, garbage, 0).folders
            assert (job.input("tune-policy") / WEIGHTS).exists()
            return {}

        monkeypatch.setattr("trimtab.stages.evaluate.run", evaluate)
        nights.run(1, "evaluate.samples=99")
    else:
        delete = cleaning._delete_attempts

        def start_a_run_first(*arguments):
            monkeypatch.setattr(cleaning, "_delete_attempts", delete)
            assert not nights.run(1)["stages"]["tune-policy"]["cached"]
            delete(*arguments)

        monkeypatch.setattr(cleaning, "_delete_attempts", start_a_run_first)
        delete_garbage(config, garbage, 0)
        assert not storage_for(first).files(first)
    assert nights.run(1)["stages"]["tune-policy"]["cached"]


def test_retention_keeps_a_version_that_is_used_under_another_name(nights):
    project, name = nights.project.set(seed=105), nights.registry.name
    for strength in (9, 1, 2, 3):
        nights.run(strength)
    nights.run(50, f"name={name}-monthly", "promote=null", f"model=models:/{name}/2")
    project.mlflow.create_registered_model(f"{name}-copy")
    project.mlflow.create_model_version(f"{name}-copy", f"models:/{name}/3")

    nights.days_passed = 30
    nights.run(5, "retention={champions: 0, days: 1}")
    assert with_files(nights) == [1, 2, 3, 5]


def test_retention_keeps_what_the_champion_of_another_mlflow_needs(other_database, nights):
    nights.project.set(seed=111)
    nights.run(1)
    shared = policy_of(nights.run(1, f"tracking_uri={other_database}"))
    nights.run(2)
    nights.days_passed = 30
    nights.run(3, "retention={champions: 0, days: 1}")
    assert with_files(nights) == [3] and (shared / WEIGHTS).exists()


@pytest.mark.parametrize("gc_comes", ["before the check", "after the check", "after the rollback"])
def test_a_rollback_during_gc_never_lands_on_deleted_files(nights, monkeypatch, gc_comes):
    project = nights.project.set(seed=112)
    first, *_ = [policy_of(nights.run(strength)) for strength in (1, 2, 3)]
    nights.days_passed = 30
    config = read_config(project.set(retention={"champions": 0, "days": 1}).file)
    garbage = find_garbage(config, 1)
    assert [version.number for version in garbage.versions] == [1, 2]
    if gc_comes == "after the rollback":  # but before it marks what it last saw as unused
        interrupt(monkeypatch, cleaning, "_mark_expired", lambda: project("rollback", "--to", 1))
        delete_garbage(config, garbage, 1)
    else:
        step = "holding" if gc_comes == "before the check" else "commit"
        interrupt(monkeypatch, ChampionLog, step, lambda: delete_garbage(config, garbage, 1))
        project("rollback", "--to", 1)
    assert nights.champion == (3 if gc_comes == "before the check" else 1)
    nights.registry.verify(nights.registry.champion())
    assert (first / WEIGHTS).exists() == (nights.champion == 1)


def test_a_copy_of_the_database_does_not_delete_the_originals_files(nights):
    for strength in (3, 2, 1):
        nights.run(strength, "seed=106")
    copy = copy_of(nights.project.config["tracking_uri"], nights.project.folder / "copy")
    ended = nights.project.set(retention={})("gc", *EVERYTHING, f"--set=tracking_uri={copy}")
    assert ended.json["versions"] == [2] and "was not deleted" in ended.err and with_files(nights) == [1, 2, 3]


def test_retention_keeps_what_people_adapters_and_other_configs_rely_on(nights, monkeypatch):
    project, name = nights.project.set(seed=104), nights.registry.name
    foreign = policy_of(nights.run(50, "name=another", "promote=null"))
    for strength in (9, 1, 2, 3, 4):
        nights.run(strength)
    project.mlflow.set_registered_model_alias(name, "staging", "2")
    project.mlflow.create_registered_model(f"{name}-copy")
    project.mlflow.create_model_version(
        f"{name}-copy", nights.registry.version(3).source, nights.registry.version(3).run_id
    )
    with monkeypatch.context() as patch:
        patch.setattr(promotion, "is_adapter", lambda folder: True)
        patch.setattr(promotion, "_ledger", lambda _: (Ledger(), set()))  # a stand-in has no tokenizer
        nights.run(10, f"model=models:/{name}/4", "promote.approval=manual")

    nights.days_passed = 30
    nights.run(5, "retention={champions: 0, days: 1}")
    assert with_files(nights) == [1, 2, 3, 4, 6, 7] and foreign.exists()


def test_retention_deletes_through_a_server_and_from_s3(nights, bucket, mlflow_server):
    nights.project.set(store=f"{bucket}/store", tracking_uri=mlflow_server.url, retention={"champions": 1, "days": 0})
    results = [nights.run(strength) for strength in (1, 2, 3)]
    assert [bool(storage_for(bucket).files(each["stages"]["tune-policy"]["uri"])) for each in results] == [0, 1, 1]
    assert [bool(nights.project.mlflow.list_artifacts(each["run_id"])) for each in results] == [0, 1, 1]
    assert nights.project("rollback", "--json").json["champion"] == 2
    nights.project("rollback").refused("has expired")


def test_many_nights_with_retention_stay_within_a_bound_and_can_be_rolled_back(other_database, nights):
    """TRIMTAB_NIGHTS=365 makes it a year."""
    champions, days, rng = 2, 2.5, random.Random(0)
    project = nights.project.set(tracking_uri=other_database, retention={"champions": champions, "days": days})
    places = [project.folder / "trimtab-store", project.folder / "other/mlflow-artifacts"]
    most, best, promoted, sizes = 1 + champions + 3, 1, [], []
    for night in range(NIGHTS):
        nights.days_passed, is_better = night, night % 3 == 0 or rng.random() < 0.1
        best += is_better
        if nights.gate(best if is_better else 1, f"seed={1000 + night}")["promoted"]:
            promoted.append(night + 1)
        sizes.append([storage_for(str(place)).size(str(place)) for place in places])
        assert max(sizes[-1]) < most * 1.25 * WEIGHT_BYTES, night
    assert len(project.runs()) <= most

    with closing(sqlite3.connect(database_file(other_database))) as rows:
        query = "SELECT SUM(LENGTH(key) + LENGTH(value)) FROM model_version_tags WHERE name = ?"
        history = rows.execute(query, [nights.registry.name]).fetchone()[0]
    peaks = [max(column) for column in zip(*sizes, strict=True)]
    print(f"{len(promoted)} champions. Store and MLflow's files: peak {peaks}, end {sizes[-1]}. Tags: {history}.")

    assert nights.champion == promoted.pop()
    for _ in range(champions):
        assert project("rollback", "--json").json["champion"] == promoted.pop()
