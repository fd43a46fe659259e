"""What `validate` and the start of a run find before any training."""

from types import SimpleNamespace

import pytest

from tests.project import ROOT, texts
from tests.servers import free_port
from trimtab.config.reading import read_config
from trimtab.preflight.advice import advise


def warnings_of(project):
    return " ".join(project("validate", "--json").json["warnings"])


def test_validate_tries_a_scorer_on_the_prompts_and_their_columns(project):
    project.write("rows.jsonl", [{"prompt": "a", "n": 5}, {"prompt": "b", "n": None}])
    project.write("column.py", "def score(completions, n, **_): return n")
    parts = {"own": {"scorer": {"function": "column.py:score"}}, "short": {"scorer": {"length": 2}}}
    result = project.scored_by({"sum": parts}, data__prompts="rows.jsonl")("validate", "--json").json
    assert result["scorers"] == {"reward.scorer.sum.own.scorer": [5, None, 5]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("[1 / 0 for text in responses]", ['bad.py", line 3', "ZeroDivisionError", "a trial response"]),
        ("sys.exit()", ['bad.py", line 3', "called exit"]),
        ("dict(enumerate(responses))", ["must return a list"]),
    ],
)
def test_validate_refuses_a_scorer_that_fails(project, body, words):
    project.write("bad.py", f"import sys\ndef score(prompts, responses):\n    return {body}\n")
    project.set(evaluate__judge={"function": "bad.py:score"})("validate").refused("evaluate.judge failed", *words)


def test_validate_tries_a_suites_scorer_on_the_suites_prompts(project):
    project.write("inverse.py", "def score(completions, n, **_): return [1 / each for each in n]")
    suite = {
        "prompts": project.write("sums.jsonl", [{"prompt": "a", "n": 2}]),
        "scorer": {"function": "inverse.py:score"},
    }
    result = project.set(evaluate__suites={"sums": suite})("validate", "--json").json
    assert result["scorers"] == {"evaluate.suites.sums.scorer": [0.5] * 3}
    project.write("sums.jsonl", [{"prompt": "a", "n": 0}])
    project("validate").refused("evaluate.suites.sums.scorer failed", "ZeroDivisionError")


def test_what_may_never_happen_in_the_run_is_only_a_warning(project):
    project.write("share.py", "def score(_, responses): return [1 / len(text) for text in responses]")
    judge = {"http": f"http://127.0.0.1:{free_port()}"}
    warned = warnings_of(project.scored_by({"function": "share.py:score"}, evaluate__judge=judge))
    assert "reward.scorer fails on an empty response" in warned and "could not be tried from here" in warned


@pytest.mark.parametrize(
    ("scorer", "needed"),
    [
        ({"answer": "result"}, "the column result"),
        ({"sum": {"a": {"scorer": {"length": 3}}}}, "sampled tokens"),
        ({"function": "ids.py:score"}, "sampled tokens"),
    ],
)
def test_a_scorer_that_cannot_score_a_corpus_is_refused_at_once(project, scorer, needed):
    project.write("ids.py", "def score(completion_ids, **_): ...")
    project.scored_by(scorer, policy={"method": "ilql"}, data__texts=project.write("texts.jsonl", texts(20)))
    project("validate").refused(needed, "as text alone")


def test_limits_that_cut_most_of_the_data_draw_warnings(project):
    project.set(generation__max_new_tokens=32)
    assert not warnings_of(project)
    project.set(generation__max_new_tokens=1, data__max_length=4, data__max_dropped_share=1)
    for warned in (warnings_of(project), " ".join(project.run("--until", "tokenize")["warnings"])):
        assert "generation.max_new_tokens is 1, but most" in warned and "data.max_length is 4, but most" in warned


def test_sharding_over_several_nodes_draws_a_warning(project, caplog):
    for nodes in (1, 2):
        settings = ["policy.fsdp=true", "policy.steps=99", f"platform.nodes={nodes}"]
        config = read_config(ROOT / "pipelines/nightly.yaml", settings)
        advise(config, SimpleNamespace(data={}), {})
        assert ("RDMA" in caplog.text) == (nodes == 2)


@pytest.mark.parametrize("section", ["reward", "policy"])
def test_a_warm_up_that_outlasts_the_run_draws_a_warning(project, section):
    project.set(generation__max_new_tokens=32, reward__batch_size=60, reward__epochs=1)
    assert not warnings_of(project.set(**{f"{section}__warmup_steps": 2}))
    warned = warnings_of(project.set(**{f"{section}__warmup_steps": 3}))
    assert f"{section}.warmup_steps is 3, but training takes only 2 steps" in warned
