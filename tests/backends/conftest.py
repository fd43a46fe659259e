import pytest
import yaml

from tests.project import ROOT, trimtab


@pytest.fixture
def nightly(tmp_path):
    """Compiles the example config to its YAML documents. No server that it names exists."""

    def compiled(target, *sets):
        file, changes = tmp_path / f"{target}.yaml", [word for change in sets for word in ("--set", change)]
        result = trimtab("compile", ROOT / "pipelines/nightly.yaml", "--target", target, "-o", file, *changes)
        assert result.status == 0, result.err
        return list(yaml.safe_load_all(file.read_text()))

    return compiled
