"""The measures of responses, by hand."""

import torch

from trimtab.evaluation.measurement import distinct, wins
from trimtab.scorers.scoring import above


def test_distinct_pairs_and_wins():
    assert distinct(["a b c", "A b", ""], 2)(torch.tensor([True, True, True])) == 2 / 3
    assert wins(torch.tensor([1.0, 2, 3]), torch.tensor([2.0, 2, 2])).tolist() == [0, 0.5, 1]


def test_a_response_without_a_score_neither_ties_nor_is_negative():
    scores = torch.tensor([1.0, torch.nan, -1])
    assert wins(scores, torch.tensor([0, 0, torch.nan])).isnan().tolist() == [False, True, True]
    assert above(scores, 0).nanmean() == 0.5
