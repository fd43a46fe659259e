"""A model must end up where MLflow's other clients can read it."""

import json
import os
import time

import pytest
from requests import Session

from tests.project import trimtab
from trimtab.errors import InputError
from trimtab.registry.client import POLICY, Registry, write_manifest
from trimtab.store.artifacts import Manifest
from trimtab.tracking import run as run_module
from trimtab.tracking.run import Run
from trimtab.tracking.server import delete_artifacts

pytestmark = pytest.mark.slow


@pytest.fixture
def local_root(remote):
    """A project whose experiment keeps its artifacts under a plain path."""
    remote.mlflow.create_experiment(remote.config["name"], str(remote.folder / "root"))
    return remote


def test_a_pod_refuses_a_local_root_before_any_training_and_closes_its_run(local_root, monkeypatch):
    monkeypatch.chdir(folder := local_root.folder)
    words = ("--config", json.dumps(local_root.config), "--execution", "nightly")
    trimtab("step", "start", *words, f"--pending={folder}/pending").refused("local path", "--artifacts-destination")
    assert trimtab("step", "finish", *words, f"--report={folder}/report", f"--metrics={folder}/metrics").status == 0
    assert local_root.runs()[0].info.status == "FAILED" and not (folder / "root").exists()


def test_doctor_refuses_a_local_root_only_for_a_cluster(local_root):
    local_root("doctor").refused("FAILED artifacts", "local path")
    assert local_root.set(platform=None)("doctor", "--json").json["checks"]["artifacts"]["ok"]
    assert not local_root.runs()


def test_a_model_is_not_registered_from_a_disk_that_the_server_cannot_see(local_root, monkeypatch):
    uri, name = local_root.config["tracking_uri"], local_root.config["name"]
    listing = run_module.server_lists

    def on_another_disk(*arguments):
        (local_root.folder / "root").rename(local_root.folder / "elsewhere")
        return listing(*arguments)

    monkeypatch.setattr(run_module, "server_lists", on_another_disk)
    with pytest.raises(InputError, match="local path"):
        Registry(uri, name).register(local_root.folder, Run(uri, name, "run", time.time()), "digest", {})
    assert not Registry(uri, name).holding("digest")


def test_a_models_transfers_get_longer_than_other_requests(remote, monkeypatch):
    uri, name, timeouts = remote.config["tracking_uri"], remote.config["name"], {}
    registry, run = Registry(uri, name), Run(uri, name, "run", time.time())

    def noting(session, method, url, *, request=Session.request, **options):
        timeouts[method] = options["timeout"]
        return request(session, method, url, **options)

    monkeypatch.setattr(Session, "request", noting)
    (policy := remote.folder / POLICY).mkdir(parents=True)
    remote.write("MLmodel", "flavors: {}")
    remote.write(f"{POLICY}/weights", "many")
    version = registry.register(remote.folder, run, write_manifest(policy, Manifest("sft", "key")), {})
    assert timeouts["PUT"] >= 3600 and timeouts["POST"] == int(os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"]) == 30
    registry.verify(version)
    assert timeouts["GET"] >= 3600
    delete_artifacts(version.source, uri)
    assert timeouts["DELETE"] >= 3600
