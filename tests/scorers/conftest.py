import pytest

from trimtab.config.reading import checked
from trimtab.config.scorers import ScorerSpec
from trimtab.data.sources import Sources
from trimtab.scorers.loading import Scorers


@pytest.fixture
def context(tmp_path):
    return Scorers(Sources(tmp_path, ""), precision="fp32")


@pytest.fixture
def spec(tmp_path):
    """`spec(regex="a")` is that scorer as a config in `tmp_path` describes it."""
    return lambda **written: checked(ScorerSpec, written, "test", tmp_path)


@pytest.fixture
def load(context, spec):
    return lambda **written: context.load(spec(**written))
