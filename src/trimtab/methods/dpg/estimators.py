"""Importance-sampling estimators, in log space.

Each takes the log-probabilities of samples drawn from q, and returns one term for each sample. The mean of the terms
is the estimate. u and v are normalised distributions whose support lies within q's.
"""

import math

import torch
from torch import Tensor


def kl(log_u: Tensor, log_v: Tensor, log_q: Tensor) -> Tensor:
    # 0 * log 0 is 0. Any other NaN is a bug, so it is not hidden.
    return torch.where(log_u == -math.inf, 0, (log_u - log_q).exp() * (log_u - log_v))


def tv(log_u: Tensor, log_v: Tensor, log_q: Tensor) -> Tensor:
    return ((log_u - log_q).exp() - (log_v - log_q).exp()).abs() / 2


def js(log_u: Tensor, log_v: Tensor, log_q: Tensor) -> Tensor:
    log_mixture = torch.logaddexp(log_u, log_v) - math.log(2)
    return (kl(log_u, log_mixture, log_q) + kl(log_v, log_mixture, log_q)) / 2


def moment(feature: Tensor, log_u: Tensor, log_q: Tensor) -> Tensor:
    return (log_u - log_q).exp() * feature


DIVERGENCES = {"kl": kl, "tv": tv, "js": js}


def effective_sample_size(log_weights: Tensor) -> Tensor:
    if not (log_weights > -math.inf).any():
        return log_weights.new_zeros(())
    return 1 / log_weights.softmax(0).square().sum()


class RunningZ(torch.nn.Module):
    """Estimates each prompt's partition function Z, as the mean of P / q over all its samples so far.

    A prompt's first estimate may come from its own group of samples, as in conditional DPG (Korbak et al. 2022).
    """

    log_sums: Tensor
    counts: Tensor

    def __init__(self, prompts: int) -> None:
        super().__init__()
        self.register_buffer("log_sums", torch.full((prompts,), -math.inf, dtype=torch.float64))
        self.register_buffer("counts", torch.zeros(prompts, dtype=torch.float64))

    def add(self, prompts: Tensor, log_weights: Tensor) -> None:
        for prompt in prompts.unique():
            own = log_weights[prompts == prompt]
            self.log_sums[prompt] = torch.logaddexp(self.log_sums[prompt], own.logsumexp(0))
            self.counts[prompt] += len(own)

    @property
    def log_z(self) -> Tensor:
        return self.log_sums - self.counts.log()

    def mean(self) -> Tensor:
        """Return the mean Z of the prompts that have been sampled."""
        return self.log_z[self.counts > 0].exp().mean()
