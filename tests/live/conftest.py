import os
import uuid

import pytest

from tests.live.cluster import LiveProject, Namespace
from trimtab.store.storage import _s3

# It imports a file beside it, which --upload must take along. In a pod with HOLD set, rank 0 waits in that step until
# the test has acted. The scorer pauses the training process and returns, since a signal soon ends a scorer that hangs.
# With STAY_AWAKE the scorer itself waits, so that training's other threads go on.
HOLDING = """
import itertools, os, pathlib, psutil, threading, time
from scorers import vowels

calls = itertools.count(1)

def hold(training):
    print("holding under", training.ppid(), flush=True)
    while not pathlib.Path("/tmp/go").exists():
        time.sleep(0.1)
    training.resume()

def score(prompts, responses):
    if str(next(calls)) == os.environ.get("HOLD") and os.environ.get("RANK", "0") == "0":
        training = psutil.Process().parent()
        if os.environ.get("STAY_AWAKE"):
            hold(training)
        else:
            training.suspend()
            threading.Thread(target=hold, args=[training]).start()
    return vowels(prompts, responses)
"""


@pytest.fixture(scope="session")
def namespace(tmp_path_factory):
    """A new namespace, which is deleted afterwards. One that TRIMTAB_CLUSTER_NAMESPACE names is kept."""
    if not (image := os.environ.get("TRIMTAB_CLUSTER_IMAGE")):
        pytest.skip("it needs a cluster: make cluster-check")
    given = os.environ.get("TRIMTAB_CLUSTER_NAMESPACE")
    made = Namespace(given or f"trimtab-check-{uuid.uuid4().hex[:6]}", image, tmp_path_factory.mktemp("forwards"))
    created = made.create()
    try:
        made.install()
        with made.forwarding(), pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ACCESS_KEY_ID", "development")
            patch.setenv("AWS_SECRET_ACCESS_KEY", "development")
            patch.setenv("AWS_ENDPOINT_URL", made.forwards["s3"].url)
            patch.setenv("TRIMTAB_RETRY_SECONDS", "60")
            _s3.cache_clear()
            yield made
    finally:
        _s3.cache_clear()
        if created and not given:
            made.kubectl("delete", "namespace", made.name, "--wait=false")


@pytest.fixture(scope="session")
def new_project(namespace, models, tmp_path_factory):
    """Makes a project with a short pipeline. All of them share a store, so that only what a test changes runs."""
    store, names = f"s3://trimtab/store/{uuid.uuid4().hex[:8]}", []

    def make():
        project = LiveProject(tmp_path_factory.mktemp("project"), models(), namespace, store)
        project.write("holding.py", HOLDING)
        names.append(project.config["name"])
        return project.scored_by({"function": "holding.py:score"}, policy__steps=12, monitor={"checks": 0})

    yield make
    for name in names:  # a failed test must not leave a schedule running
        namespace.kubectl("delete", "cronworkflow", name, "--ignore-not-found")


@pytest.fixture
def live(new_project):
    return new_project()


@pytest.fixture(scope="session")
def first_runs(new_project):
    """A project, and two ended runs of it that were submitted together. They fill the store for the other tests."""
    project = new_project()
    workflows = [project.start(), project.start()]
    for workflow in workflows:
        assert workflow.wait()["phase"] == "Succeeded", workflow.nodes()
    return project, workflows
