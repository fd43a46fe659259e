"""`start: champion`, night after night, on a file that grows."""

import json
import random
from pathlib import Path

import pytest
import torch

from tests.project import VOWELS
from tests.tiny import BAD, GOOD, PLAIN, sentence
from trimtab import load
from trimtab.data.token_tables import parquet_rows
from trimtab.registry.client import Registry

pytestmark = pytest.mark.slow
LIKING = """
def liking(prompts, responses):
    return [sum((w in {good}) - (w in {bad}) for w in text.split()) for text in responses]
""".format(good=GOOD, bad=BAD)  # noqa: UP032
RULE = {"function": "liking.py:liking"}


class Nights:
    def __init__(self, project, role, **settings):
        self.project, self.role, self.rows, self.rng = project, role, [], random.Random(0)
        project.write("liking.py", LIKING)
        project.set(start="champion", data={role: "rows.jsonl"}, reward={}, policy={}, monitor__checks=0)
        project.set(
            generation__max_new_tokens=3, promote={"samples": 256, "max_samples": 256, "allow_length_lead": True}
        )
        project.set(evaluate__skip_health=["alike", "unfinished", "repetitive", "text_loss"], **settings)

    def with_suite(self):
        suite = self.project.write("suite.jsonl", [{"prompt": sentence(self.rng, PLAIN, 3)} for _ in range(20)])
        self.project.set(evaluate__suites={"liking": {"prompts": suite, "scorer": RULE}})
        return self

    def run(self, count=0, inverted=False, *words):
        for number in range(len(self.rows), len(self.rows) + count):
            good, bad = (f" {sentence(self.rng, words, 3)}" for words in ((BAD, GOOD) if inverted else (GOOD, BAD)))
            cells = {
                "demonstrations": {"completion": good},
                "preferences": {"chosen": good, "rejected": bad},
                "prompts": {},
            }
            self.rows.append({"prompt": f"{number} {sentence(self.rng, PLAIN, 2)}", **cells[self.role]})
        self.project.write("rows.jsonl", self.rows)
        self.last = self.project.run(*words)
        print(self.last["verdict"], *self.last["reasons"])  # pytest shows these if a test fails
        return self.last

    def metrics(self, stage):
        return self.last["stages"][stage]["metrics"]

    def table(self, name):
        return list(parquet_rows(Path(self.last["stages"]["tokenize"]["uri"], f"{name}.parquet")))


def test_a_lineage_learns_what_is_new_and_sets_aside_what_did_harm(project):
    nights = Nights(project, "demonstrations", sft={"learning_rate": 0.002, "epochs": 1, "batch_size": 8}).with_suite()
    first = nights.run(160)
    assert first["champion"] == 1 and nights.metrics("sft")["replayed_rows"] == 0
    held_out = {row["prompt_id"] for row in nights.table("prompts") if row["held_out"]}

    idle = nights.run()
    assert (idle["verdict"], idle["stages"], idle["status"]) == ("Nothing is new", {}, "FINISHED")
    assert (idle["champion"], idle["champion_changed"]) == (1, False)
    assert project("status", "--json").json["runs"][0]["verdict"] == "Nothing is new"

    loss = first["stages"]["sft"]["metrics"]["loss"]
    project.set(data__validation_share=0.05)
    assert nights.run(80)["champion"] == 2 and nights.last["start"]["version"] == 1
    sft = nights.metrics("sft")
    assert 70 <= sft["new_rows"] <= 80 and sft["replayed_rows"] == (sft["new_rows"] + 1) // 2
    assert sft["rows"] == sft["new_rows"] + sft["replayed_rows"] and sft["loss_base"] == pytest.approx(loss, abs=0.15)
    assert held_out < {row["prompt_id"] for row in nights.table("prompts") if row["held_out"]}
    assert nights.metrics("evaluate")["kl_original"] > nights.metrics("evaluate")["kl"] > 0
    assert 0 < nights.metrics("promote")["earlier/lead"] != nights.metrics("promote")["lead"]

    harmful = nights.run(200, True, "--set", "data.replay=0")
    assert harmful["champion"] == 2 and "later runs leave them out" in " ".join(harmful["reasons"])
    assert nights.run()["start"] == {"version": 2, "new_rows": 0, "set_aside": {"having made version 3 worse": 200}}
    assert "200 rows are set aside" in project("validate").out
    assert nights.run(60)["champion"] == 4 and nights.metrics("sft")["new_rows"] <= 60

    assert project("rollback", "--to", 1).status == 0
    account = nights.run()["start"]
    assert account["version"] == 1 and sorted(account["set_aside"].values()) == [60, 80, 200]
    assert nights.last["stages"] == {}
    project("sweep", "--grid", "sft.learning_rate=[0.1,0.2]").refused("Nothing is new")


def test_rows_that_show_no_gain_wait_and_bad_settings_are_not_held_against_them(project):
    nights = Nights(project, "demonstrations", sft={"learning_rate": 0.003, "epochs": 1, "batch_size": 8}).with_suite()
    assert nights.run(120, False, "--set", "sft.learning_rate=2")["champion"] == 0
    assert nights.metrics("promote")["worse"]
    assert nights.run()["champion"] == 2 and nights.last["start"]["set_aside"] == {}

    waiting = nights.run(6, False, "--set", "sft.learning_rate=1e-12")
    assert waiting["champion"] == 2 and "rows wait" in " ".join(waiting["reasons"])
    assert all(each["cached"] for each in nights.run(0, False, "--set", "sft.learning_rate=1e-12")["stages"].values())
    assert project("validate", "--json").json["start"]["new_rows"] == waiting["start"]["new_rows"] > 0

    nights.run(200, True, "--set", "data.replay=0")
    account = project("validate", "--json").json["start"]
    assert list(account["set_aside"].values()) == [200] and account["new_rows"] == waiting["start"]["new_rows"]


def test_the_referee_goes_on_too_and_adapters_do_not_pile_up(project):
    policy = {"method": "dpo", "learning_rate": 0.002, "epochs": 1, "quantize": "4bit", "publish": "adapter"}
    nights, name = Nights(project, "preferences", policy=policy, reward={"epochs": 1}), project.config["name"]
    project.set(promote={"samples": 8, "max_samples": 8, "limits": {"kl_original": {"max": 0}}})
    first = nights.run(120)
    assert first["plan"]["policy.lora_rank"]["value"] == 16 and "kl_original is" in " ".join(first["reasons"])
    project.mlflow.set_registered_model_alias(name, "champion", "1")

    nights.run(20, False, "--set", "policy.learning_rate=1e-12")
    tuned = [night["stages"]["tune-policy"]["uri"] for night in (first, nights.last)]
    torch.testing.assert_close(*(load(uri).model.state_dict() for uri in tuned))
    assert (
        json.loads(Path(tuned[1], "adapter_config.json").read_text())["base_model_name_or_path"]
        == project.config["model"]
    )
    assert abs(nights.metrics("evaluate")["kl"]) < 1e-4 < abs(nights.metrics("evaluate")["kl_original"])
    before, after = first["stages"]["train-reward"]["metrics"], nights.metrics("train-reward")
    assert after["steps"] < before["steps"] / 2 and after["validation_rows"] > before["validation_rows"]
    project("run", "--set", "policy.lora_rank=8").refused("lora_rank 16")

    project.mlflow.set_registered_model_alias(name, "champion", "2")
    assert project.set(retention={"champions": 0, "days": 0}).run()["verdict"] == "Nothing is new"
    assert Registry(project.config["tracking_uri"], name).version(1).is_expired
    assert project("export", project.folder / "served").status == 0
    assert "| 1 |" in (project.folder / "served/README.md").read_text()


def test_a_method_that_samples_goes_on_and_a_stage_with_nothing_new_passes_the_champion_on(project, models):
    policy = {"method": "rloo", "steps": 12, "learning_rate": 0.01}
    nights = Nights(project, "prompts", policy=policy, reward={"scorer": VOWELS}, sft={"learning_rate": 0.003})
    rows = [{"prompt": f"shown {n}", "completion": f" {sentence(nights.rng, GOOD + PLAIN, 3)}"} for n in range(80)]
    project.set(data__demonstrations=project.write("shown.jsonl", rows), promote__samples=128)
    assert nights.run(200)["champion"] == 1

    nights.run(40)
    assert nights.metrics("sft")["steps"] == 0
    tuning = nights.metrics("tune-policy")
    assert (
        sum(not row["held_out"] for row in nights.table("prompts")) == tuning["new_rows"] + tuning["replayed_rows"] < 60
    )
    assert nights.metrics("evaluate")["kl_original"] > nights.metrics("evaluate")["kl"]

    other = project.set(model=str(models("llama")))("validate", "--json")
    assert other.json["start"]["version"] is None and "another model" in other.err


def test_a_config_cannot_name_its_own_champion_as_its_model(project):
    project.set(model=f"models:/{project.config['name']}@champion")("run").refused("start: champion")
    project.set(model="gpt2", start="champion", data={}, reward={"scorer": {"contains": "a"}})("run").refused(
        "new rows"
    )
