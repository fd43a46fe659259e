"""A role with several sources, each with its weight, columns and transform."""

import random
from collections import Counter
from pathlib import Path

import pytest

from tests.project import VOWELS, pairs
from trimtab.backends.upload import uploaded
from trimtab.config.reading import checked, read_config
from trimtab.config.schema import Config
from trimtab.data.selection import Offer, copies_of, select
from trimtab.data.sources import temporary_sources
from trimtab.data.token_tables import parquet_rows
from trimtab.stages.keys import Keys

PREP = """
def clean(row):
    print("it may print")
    if "poor" in row["Bad"]:
        return None
    return {"question": row["Question"].upper(), "chosen": row["Good"], "rejected": row["Bad"]}

def fails(row):
    return {**row, "n": 1 / ("poor" not in row["rejected"])}

def wrong(row):
    return [row]

def exits(row):
    import os
    os._exit(3)
"""


def numbered(count, word):
    return [row | {"prompt": f"{word} {n} {row['prompt']}"} for n, row in enumerate(pairs(count))]


def mixed(project):
    project.write("prep.py", PREP)
    sheet = "Question;Good;Bad\n" + "".join(";".join(row.values()) + "\n" for row in numbered(80, "sheet"))
    renamed = [{"q": row["prompt"], "a": row["chosen"], "b": row["rejected"]} for row in numbered(200, "rare")]
    sources = [
        project.write("plain.jsonl", numbered(60, "plain")),
        {"path": project.write("sheet.csv", sheet), "transform": "prep.py:clean", "weight": 2},
        {"path": project.write("x.jsonl", renamed), "weight": 0.25, "name": "rare"},
    ]
    sources[2]["columns"] = {"prompt": "q", "chosen": "a", "rejected": "b"}
    return project.set(data__preferences=sources, monitor__checks=0)


def test_each_source_is_read_weighted_and_measured_in_its_own_way(project):
    result = mixed(project).set(policy={"method": "dpo", "epochs": 0.2}, evaluate__judge=VOWELS).run()
    stages, dropped = result["stages"], sum("poor" in row["rejected"] for row in pairs(80))
    train, held = (
        Counter(row["source"] for row in parquet_rows(Path(stages["tokenize"]["uri"], f"{side}.parquet")))
        for side in ("train", "validation")
    )
    assert train["plain"] + held["plain"] == 60 and train["sheet"] / 2 + held["sheet"] == 80 - dropped
    assert 20 < train["rare"] < 55 and 35 < held["rare"] < 65, "a weight leaves the held-out rows whole"
    counts = stages["tokenize"]["metrics"]
    assert counts["preferences/dropped"] == dropped
    assert counts["preferences/skipped"] == 200 - train["rare"] - held["rare"]

    tuning, evaluation = (stages[stage]["metrics"] for stage in ("tune-policy", "evaluate"))
    assert {name: tuning[f"source/{name}/rows"] for name in held} == held
    hits = sum(tuning[f"source/{name}/accuracy"] * rows for name, rows in held.items())
    assert hits / held.total() == pytest.approx(tuning["accuracy"])
    assert "source/rare/judge_base" in evaluation and "by source" in Path(result["report"]).read_text()
    names = {each.dataset.name for each in project.mlflow.get_run(result["run_id"]).inputs.dataset_inputs}
    assert names == {"preferences/plain", "preferences/sheet", "preferences/rare"}


def test_a_sources_loss_is_that_of_its_own_tokens(project):
    files = {
        name: project.write(f"{name}.jsonl", [{"prompt": r["prompt"], "completion": r["chosen"] * n} for r in rows])
        for name, n, rows in (("short", 1, numbered(40, "a")), ("long", 6, numbered(40, "b")))
    }
    project.set(data={"demonstrations": list(files.values())}, policy={}, reward={}, monitor__checks=0)
    both = project.set(sft={"epochs": 0.1}).stages("--until", "sft")["sft"]["metrics"]
    alone = project.set(data__demonstrations=files["short"]).stages("--until", "sft")["sft"]["metrics"]
    assert both["source/short/loss_base"] == pytest.approx(alone["loss_base"], abs=1e-4)


@pytest.mark.parametrize(("title", "separator"), [("", ","), ("Export of March\n\n", ";")])
def test_a_sheets_columns_need_be_known_only_to_its_transform(project, title, separator):
    project.write("prep.py", "def clean(row): return dict(prompt=row['Frage'], chosen=row['Ja'], rejected=row['Nein'])")
    rows = [("Frage", "Ja", "Nein"), *([f'"{cell}"' for cell in row.values()] for row in numbered(60, "a, b; c"))]
    sheet = project.write("sheet.csv", title + "".join(separator.join(row) + "\n" for row in rows))
    project.set(data__preferences={"path": sheet, "transform": "prep.py:clean"})
    assert project.stages("--until", "tokenize")["tokenize"]["metrics"]["preferences/rows"] == 60


def test_a_transform_is_in_the_key_and_travels_with_an_upload(project):
    def data_key(config):
        with temporary_sources(config.tracking_uri) as sources:
            return Keys(config, sources).hashed["data"]

    before = data_key(config := read_config(mixed(project).file))
    assert data_key(checked(Config, uploaded(config), "uploaded", project.folder)) == before
    project.write("prep.py", PREP + "# changed")
    assert data_key(config) != before


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"path": "pairs.jsonl", "transform": "prep.py:fails"}, ["pairs.jsonl, line ", "ZeroDivisionError"]),
        ({"path": "pairs.jsonl", "transform": "prep.py:wrong"}, ["line 1", "Return a dict or None"]),
        ({"path": "pairs.jsonl", "transform": "prep.py:exits"}, ["line 1", "status 3"]),
        ({"path": "pairs.jsonl", "transform": "prep.py:absent"}, ["no function absent"]),
        ([{"path": "pairs.jsonl", "wieght": 2}], ["Did you mean weight?"]),
        ({"path": "pairs.jsonl", "weight": 0}, ["weight is 0"]),
        ({"path": "pairs.jsonl", "traces": "bot"}, ["either path or traces"]),
        ({"traces": "bot"}, ["expectation"]),
        ({"traces": "absent", "expectation": "better"}, ["no experiment 'absent'"]),
        ([], ["at least 1"]),
        ([3], ["data.preferences.0", "quotes"]),
    ],
)
def test_a_bad_source_is_explained(project, source, words):
    project.write("prep.py", PREP)
    project.set(data__preferences=source)("validate").refused(*words)


@pytest.mark.parametrize("seed", range(20))
def test_a_selection_has_every_new_row_its_share_of_old_ones_and_both_labels(seed):
    rng = random.Random(seed)
    share, replay, label = rng.random(), rng.choice([0, 0.1, 0.5, 3]), rng.choice([0.0, 1.0])
    offers = [Offer(n, new := rng.random() < share, 1, label if new else n % 2) for n in range(rng.randint(40, 200))]
    selection = select(offers, replay, when_idle=0, salt=str(seed))
    new, old = ([each for each in offers if each.is_new == side] for side in (True, False))
    replayed = [each for each in old if selection.replays(each.id)]
    assert selection[:3] == (len(new), len(replayed), len(new) + len(replayed))
    assert 0 <= len(replayed) - min(len(old), replay * len(new)) <= 2
    assert {each.label for each in new + replayed} == {each.label for each in offers}


@pytest.mark.parametrize("weight", [0.1, 1, 2.5])
def test_copies_average_to_the_weight(weight):
    assert sum(copies_of(key, weight) for key in range(4000)) / 4000 == pytest.approx(weight, abs=0.03)
