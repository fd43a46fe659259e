"""Reward functions that were written for verl."""

import pytest

from trimtab.errors import InputError
from trimtab.scorers.base import Completions
from trimtab.scorers.calling import users_function

ROWS = [
    {"data_source": "sums", "reward_model": {"style": "rule", "ground_truth": "3"}, "extra_info": {"index": 5}},
    {"ground_truth": "4"},
]
BATCH = Completions(["p", [{"role": "user", "content": "Hi"}]], ["3", "5"], columns=ROWS)


def values(function, batch=BATCH):
    return users_function(function, "f", "{prompt}")(batch).values


def test_it_is_called_once_for_each_response_with_copies():
    calls = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        calls.append((data_source, solution_str, ground_truth, extra_info.pop("index", None)))
        return solution_str == ground_truth

    assert values(compute_score) == [1, 0] and ROWS[0]["extra_info"] == {"index": 5}
    assert calls == [("sums", "3", "3", 5), (None, "5", "4", None)]


def test_its_other_forms_work(caplog):
    def two(solution_str, ground_truth, method="strict"):
        return float(solution_str == ground_truth)

    async def awaited(solution_str, **kwargs):
        return {"score": two(solution_str, kwargs["ground_truth"]), "pred": solution_str}

    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        return [{"score": score} for score in map(two, solution_strs, ground_truths)]

    assert values(two) == values(awaited) == values(batched) == [1, 0]
    assert "Only the `score` of f is recorded, not pred" in caplog.text


def test_a_missing_truth_or_score_is_explained():
    with pytest.raises(InputError, match=r"needs a ground_truth.*'answer'"):
        values(lambda solution_str, ground_truth: 0, Completions(["p"], ["3"], columns=[{"answer": "3"}]))
    with pytest.raises(InputError, match=r"gave \{'acc': 1\} for '3'"):
        values(lambda solution_str: {"acc": 1})


def test_validate_tries_it_on_rows_in_verls_layout(project):
    code = "def score(data_source, solution_str, ground_truth, extra_info): return ground_truth in solution_str"
    project.write("checks.py", code)
    row = {"data_source": "sums", "reward_model": {"ground_truth": "42"}}
    project.write("verl.jsonl", [row | {"prompt": f"we {n}"} for n in range(20)])
    project.scored_by({"function": "checks.py:score"}).set(data={"prompts": "verl.jsonl"})
    assert project("validate", "--json").json["scorers"]["reward.scorer"] == [0, 1, 0]
