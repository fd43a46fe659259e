"""A reward function sees all the responses to a prompt in one call, however many processes there are."""

import pytest

from tests.distributed.group import on_ranks
from trimtab.config.core import Generation
from trimtab.models.policy_files import base_policy
from trimtab.sampling.sampler import sample
from trimtab.scorers.base import from_function
from trimtab.scorers.scoring import score, shares_of
from trimtab.training.randomness import generator


def test_each_row_is_in_one_share_with_the_rest_of_its_group():
    assert shares_of("aaaabbbb", 3) == [[0, 1, 2, 3], [4, 5, 6, 7], []]
    assert shares_of("aabbaacc", 4) == [[0, 1, 4, 5], [2, 3], [], [6, 7]]
    assert shares_of("abcd", 2) == [[0, 1], [2, 3]]


def score_places_in_groups(folder):
    policy = base_policy(folder, "{prompt}", Generation(max_new_tokens=1), "fp32")
    samples = sample(policy, list(map(policy.codec.prompt, "aaabbbba")), generator(0))
    places = from_function(lambda prompts, _: [prompts[:row].count(each) for row, each in enumerate(prompts)])
    assert score(places, samples).tolist() == [0, 1, 2, 0, 1, 2, 3, 3]


@pytest.mark.slow
def test_three_processes_score_as_one_does(models):
    score_places_in_groups(models())
    on_ranks(3, score_places_in_groups, models())
