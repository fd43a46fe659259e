"""The gate's rows share no conversation with any training row."""

import json
import random
from pathlib import Path

import pytest

from tests.gate.mixes import in_table, mix, named
from tests.project import VOWELS, pairs
from trimtab.config.changing import with_settings
from trimtab.config.reading import read_config
from trimtab.data.codec import Codec
from trimtab.data.demonstrations import write_demonstrations
from trimtab.data.roles import OVERLAP
from trimtab.data.sources import Sources
from trimtab.data.split import is_held_out, set_aside, split_key
from trimtab.data.token_tables import Prompts, Split
from trimtab.gate.held_out import held_out
from trimtab.runtime.mirror import history_of
from trimtab.stages.job import roles_of
from trimtab.stages.tokenize import prepare


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15))
def test_no_mix_of_roles_and_layouts_leaks_tonight_or_from_an_earlier_night(project, models, tmp_path, seed):
    rng, model = random.Random(seed), models("llama", "chat", max_position_embeddings=256)
    project.set(model=str(model), generation__max_new_tokens=4)
    codec, seen, trained, left = Codec.load(model), set(), set(), 0
    for night in range(2):
        method = mix(rng, project)
        config = with_settings(read_config(project.file), {"data.max_length": 256, "data.as_chat": rng.random() < 0.5})
        folders = [tmp_path / f"{name}{night}" for name in ("tokenize", "sft")]
        sources = Sources(tmp_path, "")
        folders[0].mkdir()
        prepare(config, sources, [], folders[0])
        if config.data.demonstrations:
            folders[1].mkdir()
            write_demonstrations(config.data, sources, Codec.of(model, config.data), folders[1])
        for folder in filter(lambda each: each.exists(), folders):
            seen |= Split.read(folder, for_checks=True).conversations()
            trained |= in_table(folder / "train.parquet", codec)
        prompts = Prompts.read(folders[0])
        if method == "rloo":
            seen |= prompts.tuning.conversations() | prompts.check.conversations()
            trained |= in_table(folders[0] / "prompts.parquet", codec)

        rows = held_out(roles_of(config, sources), prompts, seen, 1000)
        assert len(trained) > 40 and not named([rows.prompts, rows.examples]) & trained
        assert not named(rows.prompts) & named([*prompts.evaluation] if prompts.held_out else [])
        left += len(rows.prompts)
    assert left > 3, "a gate with no rows would not leak either"


def test_one_validation_file_serves_prompts_and_demonstrations(project):
    rows = [{"question": row["prompt"], "answer": "so\n#### 1"} for row in pairs(60)]
    tests = [{"question": f"what is {number}", "answer": f"so\n#### {number}"} for number in range(40)]
    file = project.write("train.jsonl", [*rows, tests[0]])
    project.set(data={"prompts": file, "demonstrations": file, "validation": project.write("test.jsonl", tests)})
    project.set(reward={"scorer": {"answer": "answer"}}, promote={"samples": 8})
    checked = project("validate", "--json").json
    data = checked["data"]
    assert data["prompts"]["held_out"] == data["validation.demonstrations"]["held_out"] == 40
    assert data["prompts"]["dropped"] == data["demonstrations"]["dropped"] == {OVERLAP: 1}
    assert 20 < checked["gate"]["rows"] < 34 and 0.55 < checked["gate"]["lead"] < 0.8
    assert f"The gate will have {checked['gate']['rows']} held-out conversations" in project("validate").out

    stages = project.set(promote={"samples": 64, "max_samples": 64}).stages()
    assert stages["promote"]["metrics"]["prompts"] == checked["gate"]["rows"]
    assert all("what is" in row["prompt"] for row in history_of(stages["evaluate"]["uri"]).tables["samples"])


def test_label_leaves_out_the_prompts_of_the_validation_file(project):
    project.scored_by(reward={}, label={"scorer": VOWELS, "comparisons": 200, "samples": 2})
    stages = project.set(data__validation=project.write("dev.jsonl", pairs(100))).stages("--until", "label")
    lines = Path(stages["label"]["uri"], "comparisons.jsonl").read_text().splitlines()
    labelled = {json.loads(line)["prompt"] for line in lines}
    assert len(labelled) > 50 and not labelled & {row["prompt"] for row in pairs(100)}


def test_with_too_few_rows_the_gate_does_not_decide_on_training_rows(project):
    rows = [{"prompt": f"the {number}", "completion": " good"} for number in range(3)]
    project.set(data={"demonstrations": project.write("few.jsonl", rows * 20)}, reward={}, policy={}, promote={})
    assert "so it can promote nothing" in project.set(sft={"learning_rate": 0.01})("validate").err
    promote = project.stages()["promote"]
    assert not promote["metrics"]["promoted"] and promote["metrics"].get("prompts", 0) < 3
    assert project.stages("--set", "promote.allow_seen_prompts=true")["promote"]["metrics"]["promoted"]


@pytest.mark.parametrize(
    ("validation", "words"),
    [
        ("prompts.txt", "cannot be read as preferences"),
        ({"feedback": "pairs.jsonl"}, "data.validation.feedback tests what is learned from data.feedback"),
        ({}, "name one file"),
        ("pairs.jsonl", "has no rows"),
    ],
)
def test_a_validation_file_that_cannot_serve_is_refused(project, validation, words):
    project.write("prompts.txt", "we\nit")
    project.set(data__validation=validation)("validate").refused(words)


@pytest.mark.parametrize("rare", [True, False])
def test_kto_runs_if_the_rows_that_are_set_aside_have_one_label(project, rare):
    prompts = [f"the {number}" for number in range(90)]
    aside = set_aside(key for key in map(split_key, prompts) if not is_held_out(key, 0.25))
    rows = [{"prompt": each, "completion": " good", "label": (split_key(each) in aside) == rare} for each in prompts]
    project.set(
        data={"feedback": project.write("thumbs.jsonl", rows)}, reward={}, policy={"method": "kto", "epochs": 1}
    )
    assert aside and project.stages("--until", "tune-policy")["tune-policy"]["metrics"]["kept_step"] > 0
