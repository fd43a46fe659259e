"""The examples of docs/extending.md, added to a copy of the source, run through the whole pipeline."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.project import ROOT, texts

MAKE_PIPELINE_AND_RUN = """
import json, pathlib, sys
from pipelines.pipeline import compile_all

compile_all(pathlib.Path.cwd())
from tests.project import trimtab

print(json.dumps([trimtab("run", "--json", *words).json["stages"] for words in json.loads(sys.argv[1])]))
"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)


def files_in(language):
    """The first line of each block is a comment that names its file."""
    return [block.removeprefix("# ").split("\n", 1) for block in blocks(language)]


def extended_copy(folder):
    for name in ("src", "components", "pipelines", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path, code in files_in("python"):
        assert not (folder / path).exists()
        (folder / path).write_text(code)
    for path, diff in files_in("diff"):
        lines, source = diff.splitlines(keepends=True), (folder / path).read_text()
        before, after = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert source.count(before) == 1, f"the page's diff no longer applies to {path}"
        (folder / path).write_text(source.replace(before, after))
    return folder


def test_a_scorer_and_a_method_each_take_one_file_and_one_line():
    assert [Path(path).parent.name for path, _ in files_in("python")] == ["scorers", "methods", "stages"]
    scorer, method, _ = (diff for _, diff in files_in("diff"))
    assert [len(re.findall(r"^[+-]", diff, re.MULTILINE)) for diff in (scorer, method)] == [1, 1]


@pytest.mark.slow
def test_the_examples_run_through_every_stage(project):
    copy = extended_copy(project.folder / "copy")
    [settings] = map(yaml.safe_load, blocks("yaml"))
    project.scored_by(evaluate__samples=64, **settings)
    # No config needs all the stages, so two short runs take the scorer to the others.
    labelling = ["--set", "reward={}", "--set", "label={scorer: {words: 6}, comparisons: 32}"]
    caching = ["--set", "policy={method: ilql}", "--set", f"data.texts={project.write('texts.jsonl', texts(20))}"]
    runs = [[], [*labelling, "--until", "train-reward"], [*caching, "--until", "cache-rewards"]]

    command = [sys.executable, "-c", MAKE_PIPELINE_AND_RUN, json.dumps([[str(project.file), *run] for run in runs])]
    output = subprocess.check_output(command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy / "src")})
    stages, labelled, cached = json.loads(output)

    assert stages["evaluate"]["metrics"]["win_rate_low"] > 0.5, "the method learns what the scorer prefers"
    assert stages["promote"]["metrics"]["promoted"]
    assert labelled["label"]["metrics"]["comparisons"] > 0 and "train-reward" in labelled
    assert cached["cache-rewards"]["metrics"]["scored_rows"] == 20

    responses = json.loads(Path(stages["preview"]["uri"], "preview.json").read_text())["responses"]
    assert project.runs()[0].data.metrics["preview/responses"] == len(responses) > 0
    assert (copy / "components/preview/component.yaml").is_file()
