"""Two promotions at once, with the first one held at each point where the second could overtake it."""

import json

import mlflow
import pytest

from tests.stand_ins import Nights, interrupt
from trimtab.config.reading import read_config
from trimtab.errors import Stopped
from trimtab.registry.champion_log import ChampionLog
from trimtab.registry.client import Registry
from trimtab.runtime.execution import Execution, executions

WEAK, STRONG = 2, 3


@pytest.fixture(params=["folder", "s3"])
def nights(request, project, monkeypatch):
    nights = Nights(project, monkeypatch)
    if request.param == "s3":
        nights.on_s3(request.getfixturevalue("bucket"))
    return nights


def stop():
    raise Stopped("Told to stop.")


@pytest.mark.parametrize("before", ["the check", "the log's entry", "the alias moves"])
def test_a_slow_weak_run_does_not_displace_a_strong_one(nights, monkeypatch, before):
    strong = {}

    def overtake():
        strong.update(nights.gate(STRONG))

    if before == "the check":
        interrupt(monkeypatch, ChampionLog, "commit", overtake)
    elif before == "the alias moves":
        interrupt(monkeypatch, mlflow.MlflowClient, "set_registered_model_alias", overtake)
    else:  # `commit` names its entry right after its check
        interrupt(monkeypatch, ChampionLog, "commit", lambda: interrupt(monkeypatch, ChampionLog, "_uri", overtake))
    weak = nights.gate(WEAK)

    assert strong["promoted"] and not weak["promoted"]
    assert nights.champion == weak["champion"] == strong["version"] == 2
    assert nights.contests[-1] == ((STRONG, WEAK) if before == "the alias moves" else (WEAK, STRONG))


def test_a_slow_strong_run_must_beat_the_new_champion_too(nights, monkeypatch):
    interrupt(monkeypatch, ChampionLog, "commit", lambda: nights.run(WEAK))
    assert nights.gate(STRONG)["promoted"] and nights.champion == 1
    assert nights.contests == [(STRONG, 0), (WEAK, 0), (STRONG, WEAK)]
    assert nights.project("rollback", "--json").json["champion"] == 2


@pytest.mark.parametrize("nights", ["folder"], indirect=True)
def test_a_promotion_that_was_cut_short_is_completed_by_the_next_run(nights, monkeypatch):
    interrupt(monkeypatch, Registry, "apply", stop)
    assert nights.project("run", *nights.flags(STRONG)).status == 143 and nights.champion == 0
    weak, strong = nights.gate(WEAK), nights.gate(STRONG)
    assert not weak["promoted"] and strong["promoted"] and nights.contests == [(STRONG, 0), (WEAK, STRONG)]
    assert (weak["champion"], weak["champion_changed"], strong["champion_changed"]) == (1, True, False)


@pytest.mark.parametrize("nights", ["folder"], indirect=True)
@pytest.mark.parametrize(
    ("owner", "method"), [(ChampionLog, "commit"), (Registry, "apply"), (ChampionLog, "claim_news")]
)
def test_a_promotion_is_reported_exactly_once_wherever_its_run_is_stopped(nights, monkeypatch, owner, method):
    interrupt(monkeypatch, owner, method, stop)
    stopped = nights.project("run", *nights.flags(STRONG), "--json")
    assert stopped.status == 143 and not json.loads(stopped.out)["champion_changed"]
    assert [nights.run(STRONG)["champion_changed"] for _ in range(2)] == [True, False]


@pytest.mark.parametrize("nights", ["folder"], indirect=True)
def test_a_promotion_is_reported_once_if_its_run_is_killed_after_the_gate(nights, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("trimtab.backends.local.finish_step", lambda *_: None)
        assert nights.project("run", *nights.flags(STRONG), "--json").out.strip() in ("", "{}") and nights.champion == 1
    monkeypatch.setattr(Execution, "was_killed", lambda _: True)
    assert [nights.run(STRONG)["champion_changed"] for _ in range(2)] == [True, False]
    stored = executions(read_config(nights.project.file))
    assert [each.read("outcome")["champion_changed"] for each in stored] == [False, True, False]


@pytest.mark.parametrize("nights", ["folder"], indirect=True)
def test_a_late_write_whose_run_dies_is_corrected_by_the_next_run(nights, monkeypatch):
    def overtaken_then_stopped(client, *arguments, move=mlflow.MlflowClient.set_registered_model_alias):
        monkeypatch.setattr(mlflow.MlflowClient, "set_registered_model_alias", move)
        nights.run(STRONG)
        move(client, *arguments)
        raise Stopped("Told to stop.")

    monkeypatch.setattr(mlflow.MlflowClient, "set_registered_model_alias", overtaken_then_stopped)
    assert nights.project("run", *nights.flags(WEAK)).status == 143 and nights.champion == 1
    assert nights.gate(1)["champion"] == nights.champion == 2 and nights.contests[-1] == (1, STRONG)


def test_a_rollback_that_is_tried_again_goes_back_one_step(nights, monkeypatch):
    for strength in (1, 2, 3):
        nights.run(strength)
    interrupt(monkeypatch, Registry, "apply", stop)
    assert nights.project("rollback").status == 143 and nights.champion == 3
    assert nights.project("rollback", "--json").json["rolled_back"] == 3 and nights.champion == 2
    assert nights.project("rollback", "--json").json["rolled_back"] == 2 and nights.champion == 1
