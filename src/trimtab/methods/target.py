"""A target distribution: the base model times pointwise constraints, moment terms and a reward tilt.

log P(y) = log a(y) + log b(y) + coefficients . features(y) + reward(y) / beta
where a is the base model, and b(y) is 1 if y meets every pointwise constraint and 0 otherwise.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trimtab.errors import InputError
from trimtab.rollouts.source import Rollouts
from trimtab.sampling.sampler import Samples
from trimtab.scorers.scoring import Constraint


class Target(nn.Module):
    coefficients: Tensor
    pointwise: Tensor
    moments: Tensor

    def __init__(self, constraints: Sequence[Constraint], beta: float = 1.0) -> None:
        super().__init__()
        self.constraints, self.beta = constraints, beta
        self.register_buffer("moments", torch.tensor([c.moment for c in constraints], dtype=torch.float64))
        self.register_buffer("coefficients", torch.zeros_like(self.moments))
        self.register_buffer("pointwise", torch.zeros_like(self.moments, dtype=torch.bool))

    def features(self, samples: Samples) -> Tensor:
        """Return the value of each constraint's feature: [rows, constraints]."""
        columns = [constraint.feature.of(samples) for constraint in self.constraints]
        return torch.stack(columns, 1) if columns else self.moments.new_zeros(len(samples.texts), 0)

    def excess(self, features: Tensor) -> Tensor:
        """Return each feature minus its wanted moment, and 0 for a pointwise constraint."""
        return (features - self.moments) * ~self.pointwise

    def log_score(self, rollouts: Rollouts, features: Tensor) -> Tensor:
        """Return the unnormalised log P of each response: [rows]."""
        return rollouts.reference_logp.double().sum(1).cpu() + self.log_tilt(features, rollouts.rewards)

    def log_tilt(self, features: Tensor, rewards: Tensor) -> Tensor:
        """Return log P - log a, the log of the factor by which the target reweights the base model."""
        violated = ((features != self.moments) & self.pointwise).any(-1)
        tilt = features @ self.coefficients + rewards.double().cpu() / self.beta
        return tilt.masked_fill(violated, -math.inf)

    def fit(self, features: Tensor, rewards: Tensor) -> None:
        """Fit to base samples. Features are [prompts, samples, constraints], and rewards [prompts, samples]."""
        binary = ((features == 0) | (features == 1)).flatten(0, 1).all(0)
        self.pointwise = binary & ((self.moments == 0) | (self.moments == 1))
        log_weights = self.log_tilt(features, rewards)
        self._check_met(features, log_weights)
        if (soft := ~self.pointwise).any():
            met = (log_weights > -math.inf).any(1)
            self._check_range(features[met], log_weights[met])
            self.coefficients[soft] = fit_moments(features[met][..., soft], log_weights[met], self.moments[soft])

    def _check_met(self, features: Tensor, log_weights: Tensor) -> None:
        if (log_weights > -math.inf).any():
            return
        never = self.pointwise & (features != self.moments).flatten(0, 1).all(0)
        unmet = (never if never.any() else self.pointwise).nonzero().flatten().tolist()
        names = " and ".join(self.constraints[index].feature.name for index in unmet)
        raise InputError(
            f"None of the base model's {log_weights.numel()} samples meets {names}, so there is nothing to "
            "learn from. Loosen it, use prompts that invite it, or raise policy.calibration_samples."
        )

    def _check_range(self, features: Tensor, log_weights: Tensor) -> None:
        excluded = (log_weights == -math.inf)[..., None]
        lowest = features.masked_fill(excluded, math.inf).amin(1).mean(0)
        highest = features.masked_fill(excluded, -math.inf).amax(1).mean(0)
        for index, (feature, moment) in enumerate(self.constraints):
            if not self.pointwise[index] and not lowest[index] < moment < highest[index]:
                raise InputError(
                    f"The moment {moment:g} of {feature.name} cannot be reached: reweighting the base model's "
                    f"samples gives means between {lowest[index]:g} and {highest[index]:g}. Choose one "
                    "inside that range, or raise policy.calibration_samples."
                )


def fit_moments(features: Tensor, log_weights: Tensor, moments: Tensor) -> Tensor:
    """Return the coefficients at which the reweighted feature means, averaged over prompts, equal `moments`.

    They minimise a convex function whose gradient is the gap between those means and `moments`. L-BFGS is used
    because it needs no learning rate, which would depend on the features' scale.
    """
    scale = features.flatten(0, 1).std(0)
    gaps = (features - moments) / scale
    coefficients = torch.zeros_like(moments, requires_grad=True)
    solver = torch.optim.LBFGS(
        [coefficients], max_iter=200, tolerance_grad=1e-9, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        solver.zero_grad()
        value = (log_weights + gaps @ coefficients).logsumexp(1).mean()
        value.backward()
        return value

    solver.step(objective)
    weights = (log_weights + gaps @ coefficients.detach()).softmax(1)
    if not (weights[..., None] * gaps).sum(1).mean(0).abs().max() < 1e-5:
        raise InputError(
            "The moments of policy.constraints cannot be reached together: no reweighting of the base "
            "model's samples has them all. Relax one, or raise policy.calibration_samples."
        )
    return coefficients.detach() / scale
