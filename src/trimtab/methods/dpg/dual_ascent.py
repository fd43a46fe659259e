"""Correct the target's coefficients until the policy itself has the wanted moments.

A real model cannot match the fitted target exactly, and the closest that it gets falls short of the moments. So the
coefficients are treated as Lagrange multipliers, which rise for as long as a moment falls short. A model that can match
the target ends with no correction.
"""

import torch
from torch import Tensor, nn

# The policy answers late, so ascent alone would swing around the moment. A term in the present gap damps that, as in an
# augmented Lagrangian. It weighs as much as this many steps of ascent.
DAMPING = 25


class DualAscent(nn.Module):
    multipliers: Tensor
    scales: Tensor

    def __init__(self, constraints: int, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("multipliers", torch.zeros(constraints, dtype=torch.float64))
        self.register_buffer("scales", torch.ones(constraints, dtype=torch.float64))

    def calibrate(self, excess: Tensor) -> None:
        """Make the rate independent of the features' units. `excess` is as below, on the base model's samples."""
        self.scales = excess.square().mean(0).clamp(min=1e-12)

    def log_tilt(self, excess: Tensor) -> Tensor:
        """Take a step, and return what it adds to each sample's log target.

        `excess` is each feature minus its wanted moment: [rows, constraints].
        """
        ascent = -self.rate * excess.mean(0) / self.scales
        self.multipliers += ascent
        return excess @ (self.multipliers + DAMPING * ascent)
