import pytest
import torch

from trimtab.evaluation.diagnostics import calibration, diagnose, pair_accuracies
from trimtab.methods.reward_modelling import Comparison
from trimtab.models.reward import RewardModel


def test_calibration_bands():
    bands = calibration(torch.tensor([0.52, 0.58, 1.0]), torch.tensor([0.0, 1.0, 1.0]))
    assert bands == [
        pytest.approx({"confidence": 0.55, "accuracy": 0.5, "rows": 2}),
        {"confidence": 1, "accuracy": 1, "rows": 1},
    ]


def test_a_head_of_zeros_is_not_accurate(models):
    model = RewardModel.new(models(), "{prompt}", "fp32", 0)
    model.classifier.score.weight.data.zero_()
    metrics = diagnose(model, [Comparison([n], [[5, 6], [7]], [0]) for n in range(10)], range(10)).metrics
    assert (metrics["accuracy"], metrics["ties"], metrics["longer_wins_accuracy"]) == (0.5, 10, 1)


def test_a_score_that_is_only_length_is_at_chance_with_length_held_equal():
    lengths = torch.tensor([[9.0, 3]] * 80 + [[3, 9]] * 20)  # the best response, which comes first, is mostly longer
    best, groups = torch.tensor([True, False]).expand(100, 2), torch.arange(100)
    by_length, right = (pair_accuracies(scores, best, lengths, groups) for scores in (lengths, best.double()))
    assert (by_length["pair_accuracy"], by_length["accuracy_at_equal_length"]) == pytest.approx((0.8, 0.5))
    assert right["accuracy_at_equal_length"] == pytest.approx(1) and right["accuracy_at_equal_length_low"] > 0.8
