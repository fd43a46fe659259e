"""Best-of-n against its exact mean reward on the tabular model."""

from functools import partial

import pytest

from tests import tabular
from tests.tabular import PROMPT, exact, frequencies
from trimtab.sampling.answering import best_of_n
from trimtab.sampling.sampler import sample
from trimtab.scorers.base import from_function
from trimtab.scorers.scoring import score
from trimtab.training.randomness import generator

REWARD = from_function(tabular.reward)


def test_best_of_four():
    draw = partial(sample, tabular.new_policy(), rng=generator(0))
    texts = best_of_n(draw, [PROMPT] * 10_000, partial(score, REWARD), 4)
    assert frequencies(texts).double() @ exact(tabular.reward) == pytest.approx(1.1142, abs=0.03)
