"""A response that gets no score never gains by that: in training, in `label` and in `evaluate`."""

import json
from math import nan
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from trimtab.data.content import Prompt
from trimtab.scorers.scoring import with_stand_ins
from trimtab.training.randomness import generator

EVERY_OTHER = "def score(_, texts): return [None if len(text) % 2 else len(text) for text in texts]"


def stand_ins(prompts, scores):
    samples = SimpleNamespace(prompts=[Prompt(prompt, []) for prompt in prompts])
    return with_stand_ins(torch.as_tensor(scores, dtype=torch.float64), samples)


def test_a_stand_in_is_the_lowest_score_for_its_prompt_or_else_of_all():
    assert stand_ins("aaabbc", [5, 3, nan, 1, 2, nan]).tolist() == [5, 3, 3, 1, 2, 1]
    assert stand_ins("aa", [nan, nan]).tolist() == [0, 0]


@pytest.mark.parametrize("seed", range(20))
def test_an_unscored_response_never_has_a_positive_advantage(seed):
    rng = generator(seed)
    is_unscored = torch.rand(6, 4, generator=rng) < 0.4
    scores = torch.randn(6, 4, generator=rng).masked_fill(is_unscored, nan)
    rewards = stand_ins([name for name in "abcdef" for _ in range(4)], scores.flatten()).view(6, 4)
    assert (rewards - rewards.mean(1, keepdim=True))[is_unscored].max() < 1e-9


@pytest.mark.slow
def test_label_leaves_an_unscored_response_out_of_its_comparison(project):
    project.write("some.py", EVERY_OTHER)
    project.set(data={}, label={"scorer": {"function": "some.py:score"}, "comparisons": 32})
    label = project.stages("--until", "tokenize")["label"]
    rows = list(map(json.loads, Path(label["uri"], "comparisons.jsonl").read_text().splitlines()))
    assert all(len(text) % 2 == 0 for row in rows for text in row["responses"])
    assert {len(row["responses"]) for row in rows} > {2} and 0 < label["metrics"]["unscored"] < 128


@pytest.mark.slow
@pytest.mark.charts
def test_a_measure_with_no_scores_is_missing_and_promotes_nothing(project):
    project.write("silent.py", "def score(_, texts): return [None] * len(texts)")
    silent = {"function": "silent.py:score"}
    project.scored_by(promote={"samples": 16, "max_samples": 16}, evaluate__judge=silent)
    project.set(evaluate__suites={"mute": {"prompts": "prompts.jsonl", "scorer": silent}})
    result = project.run()
    metrics = result["stages"]["evaluate"]["metrics"]
    assert "reward" in metrics and not [name for name in metrics if name.startswith(("judge", "suite/"))]
    assert not result["champion"] and "Too few responses got a score" in " ".join(result["reasons"])
    assert "<img" in Path(result["report"]).read_text() and project("run").status == 0
