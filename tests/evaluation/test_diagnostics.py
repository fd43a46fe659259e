import pytest
import torch

from trimtab.evaluation.diagnostics import calibration, diagnose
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
    metrics = diagnose(model, [Comparison([n], [[5, 6], [7]], [0]) for n in range(10)]).metrics
    assert (metrics["accuracy"], metrics["ties"], metrics["longer_wins_accuracy"]) == (0.5, 10, 1)
