"""`--force` makes a stage again, and all that depends on it."""

import json
from pathlib import Path

import pytest

from tests.project import texts
from trimtab.config.reading import read_config
from trimtab.errors import InputError
from trimtab.runtime.execution import Execution
from trimtab.runtime.parameter import forced, overridden
from trimtab.runtime.start import planned

UNDECLARED = """
from pathlib import Path
def score(prompts, responses):
    return [text.count(Path(__file__).with_name("letter").read_text()) for text in responses]
"""


def test_a_forced_stage_reads_an_undeclared_file_afresh_and_later_runs_keep_the_result(project):
    project.write("counting.py", UNDECLARED)
    project.write("letter", "e")
    project.scored_by({"function": "counting.py:score"})
    old = project.stages("--until", "normalize")["normalize"]
    project.write("letter", "o")
    stages = project.stages("--until", "normalize", "--force", "normalize")
    new = stages["normalize"]
    assert stages["tokenize"]["cached"] and new["metrics"]["raw_mean"] != old["metrics"]["raw_mean"]
    again = project.stages("--until", "normalize")["normalize"]
    assert again["cached"] and again["uri"] == new["uri"] and Path(old["uri"]).is_dir()
    project("run", "--force", "sft").refused("--force sft", "tokenize, normalize")
    project("run", "--force", "evaluate", "--until", "normalize").refused("--force evaluate")


@pytest.mark.parametrize("stage", ["label", "tokenize", "normalize", "promote"])
def test_forcing_changes_the_keys_from_that_stage_on_but_not_under_a_running_job(project, stage):
    config = read_config(project.scored_by(reward={}, label={"scorer": {"contains": "e"}}, promote={}).file)

    def keys(name, *force):
        execution = Execution(config, name)
        execution.begin(config, 1, force=force)
        return planned(execution)["keys"]

    before, first, second = keys("before"), keys("first", stage), keys("second", stage)
    later = list(before)[list(before).index(stage) :]
    assert [name for name in before if len({before[name], first[name], second[name]}) > 1] == later
    assert all(len({before[name], first[name], second[name]}) == 3 for name in later)
    assert keys("after") == second and keys("first") == first


def test_forcing_scores_a_corpus_again(project):
    project.write("counting.py", UNDECLARED)
    project.write("letter", "e")
    project.scored_by({"function": "counting.py:score"}, policy={"method": "ilql"}, cache__per_token=False)
    project.set(data__texts=project.write("texts.jsonl", texts(20)))

    def scored(*words):
        return project.stages("--until", "cache-rewards", *words)["cache-rewards"]["metrics"]["scored_rows"]

    assert [scored(), scored("--force", "normalize"), scored("--set", "normalize.std=2")] == [20, 20, 0]


def test_overrides_name_the_stages_to_force(project):
    config, overrides = read_config(project.file), json.dumps({"force": ["normalize"], "seed": 1})
    assert forced(overrides) == ["normalize"] and overridden(config, overrides).seed == 1
    with pytest.raises(InputError, match="--force sft"):
        overridden(config, "force: sft")
