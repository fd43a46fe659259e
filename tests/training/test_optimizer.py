"""The learning-rate schedules and the optimisers."""

import pytest
import torch

from trimtab.config.core import Training
from trimtab.training.optimizer import make_optimizer, rate_factor


@pytest.mark.parametrize(
    ("schedule", "after_warm_up"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_schedules(schedule, after_warm_up):
    factors = [rate_factor(Training(schedule=schedule, warmup_steps=2), step, 6) for step in range(1, 7)]
    assert factors == pytest.approx([0.5, 1, *after_warm_up], abs=1e-4)


@pytest.mark.parametrize(("name", "wanted"), [("adam", 0.9), ("adamw", 0.85), ("sgd", 0.75)])
def test_each_optimiser_takes_its_own_first_step(name, wanted):
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.tensor([2.0])
    make_optimizer([{"params": [weight]}], Training(optimizer=name, learning_rate=0.1, weight_decay=0.5)).step()
    assert weight.item() == pytest.approx(wanted)
