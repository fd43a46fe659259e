import pytest


@pytest.fixture(scope="session")
def base(models, tmp_path_factory):
    from tests.gate.reviews import fluent

    return fluent(models(), tmp_path_factory.mktemp("reviews") / "base")


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    sections = ("against_kl", "curves", "sft", "reward")
    monkeypatch.setattr("trimtab.evaluation.report.draw", lambda *_: dict.fromkeys(sections, ()))
