"""The gate and the registry, on a real MLflow server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import trimtab as api
from tests.project import VOWELS, trimtab


@pytest.fixture
def gated(project, mlflow_server):
    return project.learning(steps=5, tracking_uri=mlflow_server.url, promote={"samples": 128})


def verdict(project, *changes):
    promote = project.stages(*(word for change in changes for word in ("--set", change)))["promote"]
    return promote["metrics"]["promoted"], promote["metrics"]["version"], " ".join(promote["reasons"])


def champion(project):
    return int(project.mlflow.get_registered_model(project.config["name"]).aliases.get("champion", 0))


def versions(project):
    return project.mlflow.search_model_versions(f"name = '{project.config['name']}'")


@pytest.mark.slow
def test_a_models_life(gated):
    promoted, version, why = verdict(gated)
    assert (promoted, version, champion(gated)) == (True, 1, 1) and "beats the base model" in why

    assert verdict(gated)[:2] == (True, 1), "a repeat"
    assert gated.runs()[-1].data.tags["trimtab.verdict"] == "Version 1 was promoted in an earlier run"
    assert verdict(gated, "store=elsewhere")[:2] == (True, 1), "a repeat with an empty store"
    assert len(versions(gated)) == 1

    promoted, version, why = verdict(gated, "policy.learning_rate=0.0100001")
    assert (promoted, version, champion(gated)) == (False, 2, 1) and "not beyond noise" in why

    # Its own reward is on a far larger scale, which must not help it.
    promoted, version, why = verdict(gated, "policy.steps=1", "normalize.mean=100")
    assert (promoted, version, champion(gated)) == (False, 3, 1) and "worse than the champion" in why

    assert verdict(gated, "policy.steps=20")[:2] == (True, 4) and champion(gated) == 4

    assert gated("rollback", "--json").json["champion"] == champion(gated) == 1
    promoted, version, why = verdict(gated, "policy.steps=20")
    assert (promoted, version, champion(gated)) == (False, 4, 1) and "rolled back" in why


def test_a_broken_limit_is_a_successful_no(gated):
    promoted, _, why = verdict(gated, "promote={max_kl: 0.001, limits: {distinct_1: {min: 2}}}")
    assert not promoted and "kl is" in why and "distinct_1 is" in why and champion(gated) == 0
    assert gated.runs()[-1].info.status == "FINISHED"
    assert verdict(gated)[:2] == (True, 1), "the same version passes a looser gate"


def test_a_gamed_reward_is_flagged_and_not_promoted(gated):
    result = gated.set(
        evaluate__judge={"function": "scorers.py:few_vowels"}, policy__kl_coef=0, monitor__checks=1
    ).run()
    assert result["stages"]["tune-policy"]["metrics"]["alarm"] and result["stages"]["evaluate"]["metrics"]["alarm"]
    assert "alarm stands" in result["reasons"][0] and champion(gated) == 0
    assert "judge's score fell" in gated.runs()[-1].data.tags["trimtab.alarm"]


def test_prompts_that_the_champion_was_tuned_on_are_not_used(gated):
    assert verdict(gated, "data.validation_share=0.1")[0]
    prompts = [json.loads(line) for line in (gated.folder / "prompts.jsonl").open()]
    from trimtab.data.split import is_held_out, split_key

    gated.write("prompts.jsonl", [row for row in prompts if not is_held_out(split_key(row["prompt"]), 0.1)])
    promoted, _, why = verdict(gated, "policy.steps=20")
    assert not promoted and "No held-out prompt is new" in why


ONLY_ITS_REQUIREMENTS = """
import json, sys
for name in ("boto3", "datasets", "kfp", "sentence_transformers"):
    sys.modules[name] = None
import mlflow
mlflow.set_tracking_uri(sys.argv[1])
model = mlflow.pyfunc.load_model(sys.argv[2])
print(json.dumps([model.predict(["we", "the soup"], {"seed": 3}), sys.modules["trimtab"].__file__]))
"""


@pytest.mark.slow
def test_the_champion_serves_and_leads_back_to_what_made_it(gated):
    result = gated.set(evaluate__judge=VOWELS).run()
    name, stages, uri = f"models:/{gated.config['name']}@champion", result["stages"], gated.config["tracking_uri"]
    wanted = api.load(stages["tune-policy"]["uri"]).generate(["we", "the soup"], seed=3)
    served = subprocess.check_output([sys.executable, "-c", ONLY_ITS_REQUIREMENTS, uri, name], cwd=gated.folder)
    responses, code = json.loads(served)
    assert responses == wanted and Path(code).parent.parent.name == "code"
    file = gated.folder / gated.write("ask.txt", "we\nthe soup")
    rows = trimtab("generate", name, file, "--seed", 3, "--config", gated.file).lines
    assert [row["response"] for row in rows] == wanted

    [version] = versions(gated)
    assert (
        version.run_id == result["run_id"]
        and float(version.tags["trimtab.gain"]) == stages["normalize"]["metrics"]["gain"]
    )
    assert version.tags["trimtab.uri.tokenize"] == stages["tokenize"]["uri"]

    child = gated.set(name="child", model=name, promote=None, policy__steps=1, policy__learning_rate=1e-4).run()
    drift = child["stages"]["evaluate"]["metrics"]
    assert drift["kl"] < 0.1 and drift["kl_original"] == pytest.approx(stages["evaluate"]["metrics"]["kl"], rel=0.4)

    compared = trimtab("compare", result["run_id"], child["run_id"], "--config", gated.file, "--json").json
    assert compared["config"]["policy.steps"] == ["5", "1"] and "seed" not in compared["config"]
    assert compared["metrics"]["evaluate/kl"] == [stages["evaluate"]["metrics"]["kl"], drift["kl"]]
    assert "policy.steps" in trimtab("compare", result["run_id"], child["run_id"], "--config", gated.file).out
    trimtab("compare", result["run_id"], "0" * 32, "--config", gated.file).refused("no run")
