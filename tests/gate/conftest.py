import pytest


@pytest.fixture(scope="session")
def base(models, tmp_path_factory):
    from tests.gate.reviews import fluent

    return fluent(models(), tmp_path_factory.mktemp("reviews") / "base")
