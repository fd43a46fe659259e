"""The measures of responses, by hand."""

import torch

from trimtab.evaluation.measurement import distinct, wins
from trimtab.scorers.scoring import above


def test_distinct_pairs_and_wins():
    assert distinct(["a b c", "A b", ""], 2)(torch.tensor([True, True, True])) == 2 / 3
    assert wins(torch.tensor([1.0, 2, 3]), torch.tensor([2.0, 2, 2])).tolist() == [0, 0.5, 1]


def test_a_response_without_a_score_is_the_worst_beside_one_that_has_a_score():
    ours, theirs = torch.tensor([1.0, torch.nan, -1, torch.nan]), torch.tensor([-2, 0, torch.nan, torch.nan])
    won = wins(ours, theirs)
    assert won[:3].tolist() == [1, 0, 1] and won[3].isnan()
    assert above(ours, 0).nanmean() == 0.5
