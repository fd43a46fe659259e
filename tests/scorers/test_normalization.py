"""The gain and bias that standardise a reward."""

import math

import pytest
import torch

from tests import tabular
from tests.project import VOWELS
from tests.tabular import PROMPT
from trimtab.errors import InputError
from trimtab.sampling.sampler import sample
from trimtab.scorers.base import from_function
from trimtab.scorers.scoring import Normalization, score
from trimtab.training.randomness import generator

REWARD = from_function(tabular.reward)


def test_normalisation_finds_the_exact_gain_and_bias():
    raw = score(REWARD, sample(tabular.new_policy(), [PROMPT] * 20_000, generator(0)))
    assert Normalization.fit(raw) == pytest.approx((1.6669, -0.8053), abs=0.04)


@pytest.mark.parametrize("seed", range(5))
def test_normalised_scores_have_the_target_mean_and_spread(seed):
    mean, std, offset = (5 * torch.rand(3, generator=generator(seed)) + 0.1).tolist()
    raw = 10**offset + torch.randn(7, generator=generator(seed), dtype=torch.float64)
    gain, bias = Normalization.fit(raw, mean, std)
    assert (gain * raw + bias).mean() == pytest.approx(mean)
    assert (gain * raw + bias).std(correction=0) == pytest.approx(std)


@pytest.mark.parametrize("scores", [[1.0], [2.0, 2.0], [0.0, math.inf]])
def test_scores_that_teach_nothing_are_refused(scores):
    with pytest.raises(InputError):
        Normalization.fit(torch.tensor(scores))


def test_a_constant_part_of_a_sum_is_named(project):
    project.write("silent.py", "def score(_, texts): return [None] * len(texts)")
    parts = {"vowels": VOWELS, "tags": {"regex": "<think>"}, "silent": {"function": "silent.py:score"}}
    project.scored_by({"sum": {name: {"scorer": scorer} for name, scorer in parts.items()}})
    said = " ".join(project("run", "--until", "normalize").err.split())
    assert "`tags` of the reward was always 0" in said and "`silent` of the reward gave no score" in said
    assert "`vowels`" not in said
