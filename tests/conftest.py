import gc
import os
import uuid

import pytest

from tests import servers

for inherited in [name for name in os.environ if name.startswith(("AWS_", "MLFLOW_", "TRIMTAB_WEBHOOK"))]:
    del os.environ[inherited]
os.environ.update(
    AWS_ACCESS_KEY_ID="test-access-key",
    AWS_SECRET_ACCESS_KEY="test-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",  # nothing listens there; the `s3` fixture sets the real one
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    OMP_NUM_THREADS="1",
    TRIMTAB_RETRY_SECONDS="0",
)


@pytest.fixture(autouse=True)
def no_real_cluster(request, monkeypatch):
    """Only the live tests may reach the cluster of whoever runs them."""
    if "namespace" not in request.fixturenames:
        monkeypatch.setenv("KUBECONFIG", os.devnull)


@pytest.fixture(autouse=True)
def quick_collections():
    """Each stage ends with a garbage collection, which would walk all that earlier tests imported."""
    gc.freeze()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models("llama")` is the folder of a tiny random model of that architecture."""
    from tests import tiny  # after the settings above, which libraries read when they are imported

    root = tmp_path_factory.mktemp("models")

    def folder(architecture="gpt2", tokenizer="plain", **config):
        path = root / "-".join([architecture, tokenizer, *(f"{k}{v}" for k, v in config.items())])
        return path if path.exists() else tiny.save_model(path, architecture, tokenizer, **config)

    return folder


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    """One SQLite file for all tests, since MLflow takes seconds to make one."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def project(tmp_path, models, database, request, monkeypatch):
    pytest.importorskip("mlflow", reason="it runs the pipeline, and this is a bare GPU image")
    from tests.project import Project

    if not request.node.get_closest_marker("charts"):  # they take a fifth of a tiny run's time
        sections = ("against_kl", "curves", "sft", "reward")
        monkeypatch.setattr("trimtab.runtime.finish.draw", lambda *_: dict.fromkeys(sections, ()))
        monkeypatch.setattr("trimtab.evaluation.report.draw", lambda *_: dict.fromkeys(sections, ()))
    return Project(tmp_path, models(), database)


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    with servers.mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, aws):
    """The URI of a new, empty bucket."""
    import boto3

    aws(AWS_ENDPOINT_URL=minio.url)
    name = f"test-{uuid.uuid4().hex[:12]}"
    boto3.Session().client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture
def aws(monkeypatch):
    """Changes AWS settings, which a process otherwise reads once."""
    from trimtab.store.storage import _s3

    def change(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        _s3.cache_clear()

    yield change
    _s3.cache_clear()


@pytest.fixture
def shared():
    from tests.project import SHARED

    if not SHARED.is_dir():
        pytest.skip("it reads sample data and schemas from ../shared, which is not there")
    return SHARED


@pytest.fixture
def remote(project, bucket, mlflow_server):
    """A project that pods could run, once its files are uploaded."""
    from tests.project import VOWELS

    project.set(store=f"{bucket}/store", tracking_uri=mlflow_server.url, platform={"image": "trimtab:test"})
    return project.learning(evaluate__judge=VOWELS, monitor__checks=0, promote={"samples": 64})
