"""Quasi-rejection sampling against exact distributions on the tabular model."""

import math

import pytest
import torch

from tests import tabular
from tests.tabular import BETA, LOG_BASE, LOG_TARGET, PROMPT, exact, frequencies, total_variation
from trimtab.errors import TrimtabError
from trimtab.methods.quasi_rejection import QuasiRejection, acceptance_rate, highest_ceiling
from trimtab.methods.target import Target
from trimtab.rollouts.source import RolloutSource, loaded
from trimtab.scorers.base import from_function
from trimtab.training.randomness import generator

REWARD = from_function(tabular.reward)


def rejection():
    base = tabular.new_policy()
    source = RolloutSource(base.generation, loaded(reward=REWARD), base)
    return QuasiRejection(base, source, Target([], BETA), generator(0))


def test_quasi_rejection_follows_the_capped_target():
    capped = (LOG_BASE + (exact(tabular.reward) / BETA).clamp(max=math.log(10))).log_softmax(0)
    assert total_variation(capped, LOG_TARGET) == pytest.approx(0.3777, abs=1e-4)
    assert (
        total_variation(frequencies(rejection().sample_below(PROMPT, 20_000, math.log(10), 0.3465)).log(), capped)
        < 0.04
    )


def test_quasi_rejection_is_exact_above_the_largest_weight():
    texts = rejection().sample_below(PROMPT, 4000, math.log(149), 0.0469)
    assert total_variation(frequencies(texts).log(), LOG_TARGET) < 0.07


def test_the_ceiling_gives_the_wanted_acceptance_rate():
    log_weights = torch.randn(500, generator=generator(0))
    assert acceptance_rate(log_weights, highest_ceiling(log_weights, 0.3)) == pytest.approx(0.3, abs=1e-4)


def test_quasi_rejection_gives_up():
    with pytest.raises(TrimtabError, match="were accepted"):
        rejection().sample_below(PROMPT, 2, 50.0, 0.5)
