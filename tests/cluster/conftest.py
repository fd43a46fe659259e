import pytest
import yaml

from tests.project import ROOT, VOWELS, trimtab


@pytest.fixture
def nightly(tmp_path):
    """Compiles the example config to its YAML documents. No server that it names exists."""

    def compiled(target, *sets):
        file, changes = tmp_path / f"{target}.yaml", [word for change in sets for word in ("--set", change)]
        result = trimtab("compile", ROOT / "pipelines/nightly.yaml", "--target", target, "-o", file, *changes)
        assert result.status == 0, result.err
        return list(yaml.safe_load_all(file.read_text()))

    return compiled


@pytest.fixture
def remote(project, bucket, mlflow_server):
    """A project that pods could run, once its files are uploaded."""
    project.set(store=f"{bucket}/store", tracking_uri=mlflow_server.url, platform={"image": "trimtab:test"})
    return project.learning(evaluate__judge=VOWELS, monitor__checks=0, promote={"samples": 64})
