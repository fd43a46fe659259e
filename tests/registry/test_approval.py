"""Approval, rollback, status, and what a run's result says of the champion."""

import shutil

import pytest

from tests.project import trimtab
from tests.stand_ins import Nights
from trimtab.config.reading import read_config
from trimtab.operations.status import status as status_of
from trimtab.preflight.plan import Facts
from trimtab.registry.client import POLICY
from trimtab.registry.versions import FILES_DIGEST, SETTINGS
from trimtab.runtime import start
from trimtab.store.artifacts import OWN_MANIFEST

MANUAL = "promote.approval=manual"


@pytest.fixture
def nights(project, monkeypatch):
    return Nights(project, monkeypatch)


def told(result):
    """Return what a deploy script reads."""
    metrics = result["stages"]["promote"]["metrics"]
    assert (result["champion"], result["champion_changed"]) == (metrics["champion"], metrics["champion_changed"])
    return metrics["version"], metrics["promoted"], metrics["champion"], metrics["champion_changed"]


def history(nights):
    """Return every verdict and change that the registry holds."""
    tags = ((version.number, *tag) for version in nights.registry.versions() for tag in version.tags.items())
    return {tag for tag in tags if tag[1].startswith(("trimtab.verdict.", "trimtab.change."))}


def test_a_result_names_the_champion_of_today_even_when_it_is_cached(nights):
    assert told(nights.run(2)) == (1, True, 1, True)
    assert told(nights.run(2)) == (1, True, 1, False)
    assert told(nights.run(1)) == (2, False, 1, False)
    assert told(nights.run(3)) == (3, True, 3, True)

    result = nights.run(2)
    assert result["stages"]["promote"]["cached"] and told(result) == (1, False, 3, False)
    assert result["verdict"] == "Version 1 is no longer the champion"
    assert result["reasons"][-1] == "The champion is version 3."
    logged = nights.project.runs()[-1].data.metrics
    assert (logged["promote/champion"], logged["promote/promoted"]) == (3, 0)
    assert nights.project.run("--until", "tokenize")["champion"] == 3


def test_a_cached_result_claims_nothing_while_mlflow_is_down(nights, monkeypatch):
    nights.run(1)

    def down(*_):
        raise ConnectionError

    monkeypatch.setattr("mlflow.MlflowClient.search_model_versions", down)
    result = nights.run(1)
    assert result["champion"] is None and not result["stages"]["promote"]["metrics"]["promoted"]
    assert "did not answer" in result["reasons"][0]


def test_a_version_waits_for_approval(nights):
    project = nights.project
    result = nights.run(2, MANUAL)
    assert told(result) == (1, False, 0, False) and result["verdict"] == "Version 1 waits for approval"
    assert (nights.status()["champion"], nights.status()["pending"], nights.champion) == (None, 1, 0)
    assert "approve CONFIG 1" in project("status").out

    assert project("approve", 1, "--json").json["champion_changed"] and nights.champion == 1
    assert not project("approve", 1, "--json").json["champion_changed"]
    assert told(nights.run(2, MANUAL)) == (1, True, 1, False)
    status = nights.status()
    assert (status["champion"], status["pending"]) == (1, None) and status["since"] > status["versions"][0]["created"]
    assert status["why"] == ["A person approved it.", "Its strength is 2, against 0."]

    assert not nights.gate(1, MANUAL)["pending"]
    project("approve", 2).refused("does not wait", "rejected")
    project("approve", 9).refused("not in the registry")


def test_approval_is_refused_once_the_champion_has_changed_until_a_new_contest(nights):
    nights.run(3, MANUAL), nights.run(2, MANUAL)
    assert nights.project("approve", 2).status == 0
    nights.project("approve", 1).refused("champion has changed", "it was none, and is version 2")
    assert nights.status()["pending"] is None

    before = history(nights)
    assert nights.gate(3, MANUAL)["pending"] and nights.contests[-1] == (3, 2) and history(nights) > before
    assert nights.project("approve", 1, "--json").json["previous"] == 2 and nights.champion == 1


def test_rollback_only_adds_to_history_and_can_withdraw_the_first_champion(nights):
    nights.run(1), nights.run(2)
    before = history(nights)
    assert nights.project("rollback", "--json").json["champion"] == nights.champion == 1 and history(nights) > before
    result = nights.run(2)
    assert told(result) == (2, False, 1, False) and result["verdict"] == "Version 2 was rolled back"
    assert "rolled back" in nights.run(2, "promote.max_kl=9")["reasons"][0], "nor does another gate bring it back"

    assert "no champion" in nights.project("rollback").out and nights.champion == 0
    assert told(nights.run(1)) == (1, False, 0, False)
    nights.project("rollback").refused("not in the registry")
    moves = [(change["kind"], change["champion"]) for change in nights.status()["changes"]]
    assert moves == [("rolled back", 0), ("rolled back", 1), ("promoted", 2), ("promoted", 1)]


def test_a_model_that_lost_to_a_champion_gets_a_new_contest_only_if_that_one_is_rolled_back(nights):
    nights.run(1), nights.run(3), nights.run(2), nights.run(4)
    nights.project("rollback")
    contests = len(nights.contests)
    assert nights.run(2)["stages"]["promote"]["cached"] and len(nights.contests) == contests
    nights.project("rollback")
    assert told(nights.run(2)) == (3, True, 3, True) and nights.contests[-1] == (2, 1)


@pytest.mark.parametrize("flags", [(), ("--to", 2)])
def test_a_version_that_was_restored_by_hand_can_be_rolled_back_to(nights, flags):
    nights.run(1), nights.run(2)
    nights.project("rollback")
    nights.project.mlflow.set_registered_model_alias(nights.registry.name, "champion", "2")
    assert nights.gate(3)["promoted"]
    assert nights.project("rollback", "--json", *flags).json["champion"] == nights.champion == 2


@pytest.mark.parametrize("is_from_first_release", [False, True])
def test_settings_that_were_rolled_back_need_approval_on_new_data(nights, monkeypatch, is_from_first_release):
    nights.run(1), nights.run(2)
    if is_from_first_release:
        nights.project.mlflow.delete_model_version_tag(nights.registry.name, "2", SETTINGS)
    nights.project("rollback")
    with (nights.project.folder / "prompts.jsonl").open("a") as prompts:
        prompts.write('{"prompt": "one more"}\n')
    monkeypatch.setattr(start, "facts_of", lambda *_: Facts(10**5, 10**5, 1024, False))  # so the plan changes too
    result = nights.run(2)
    assert told(result) == (3, False, 1, False)
    made = "may have been" if is_from_first_release else "was"
    assert f"Version 2 {made} made with the same settings, and was rolled back." in result["reasons"]
    assert is_from_first_release or nights.gate(3)["promoted"], "other settings are not held back"


def test_a_damaged_version_is_not_compared_served_approved_or_restored(nights):
    project = nights.project
    for strength in (1, 2, 4):
        nights.run(strength)
    nights.run(5, MANUAL)
    nights.damage(4)
    project("approve", 4).refused("is damaged")

    nights.damage(3)
    project("run", *nights.flags(3)).refused("/3 is damaged: model.safetensors")
    project("doctor").refused("FAILED champion", "/3 is damaged")
    ask = project.folder / project.write("ask.txt", "we")
    trimtab("generate", f"models:/{project.config['name']}@champion", ask, "--config", project.file).refused("damaged")

    shutil.rmtree(nights.files_of(2))
    project("rollback").refused("Nothing was rolled back", "/2 is damaged: its files are missing")
    project("rollback", "--to", 4).refused("former champion")
    assert nights.champion == 3
    assert project("rollback", "--to", 1, "--json").json["champion"] == nights.champion == 1


def test_a_version_without_a_manifest_is_checked_by_its_digest(nights):
    """Release 0.1.0 registered such versions from a store on S3."""
    nights.run(1)
    (nights.files_of(1) / POLICY / OWN_MANIFEST).unlink()
    nights.project.mlflow.delete_model_version_tag(nights.registry.name, "1", FILES_DIGEST)
    assert not nights.gate(1, "seed=1")["promoted"]
    nights.damage(1)
    nights.project("run", *nights.flags(2)).refused("/1 is damaged")


def test_status_lists_failed_and_running_runs_and_sees_an_alias_that_was_moved_by_hand(nights, monkeypatch):
    nights.run(1), nights.run(2)
    nights.project.mlflow.set_registered_model_alias(nights.registry.name, "champion", "1")
    seen = []

    def fail(job):
        seen.append(status_of(read_config(nights.project.file), 1)["runs"])
        raise ValueError("broken")

    monkeypatch.setattr("trimtab.stages.evaluate.run", fail)
    assert nights.project("run", *nights.flags(3)).status == 1
    assert [(run["status"], run["stage"]) for run in seen[0]] == [("RUNNING", "evaluate")]

    status = nights.status()
    assert (status["champion"], status["why"]) == (1, ["The alias was moved by hand."])
    assert [(run["status"], run["stage"], run["verdict"]) for run in status["runs"][:2]] == [
        ("FAILED", "evaluate", "Failed in evaluate"),
        ("FINISHED", "promote", "Version 2 was promoted"),
    ]
    assert [run["run_id"] for run in status["runs"]] == [run.info.run_id for run in nights.project.runs()[::-1]]


def test_looking_creates_no_database(project):
    project.set(tracking_uri="sqlite:///mistyped.db")
    assert project("status", "--json").json["versions"] == []
    project("rollback").refused("not in the registry")
    project("approve", 1).refused("not in the registry")
    assert not (project.folder / "mistyped.db").exists()
