"""Sample close to a target distribution by rejecting some of a policy's responses."""

import math

import torch
from torch import Tensor

from trimtab.data.content import Prompt
from trimtab.errors import TrimtabError
from trimtab.methods.target import Target
from trimtab.models.policy import Policy
from trimtab.rollouts.source import RolloutSource

PILOT_SAMPLES = 128
MAX_DRAWS_FACTOR = 20  # give up after this many times the expected draws


def acceptance_rate(log_weights: Tensor, log_ceiling: float) -> float:
    return (log_weights - log_ceiling).clamp(max=0).exp().mean().item()


def highest_ceiling(log_weights: Tensor, acceptance: float) -> float:
    """Return the largest log C that accepts this share. At the largest weight sampling is exact, so it stops there."""
    finite = log_weights[log_weights > -math.inf]
    low, high = finite.min().item(), finite.max().item()
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if acceptance_rate(log_weights, middle) >= acceptance else (low, middle)
    return low


class QuasiRejection:
    """Quasi-rejection sampling (Eikema et al. 2022). It samples min(P, C * policy), where P is the target."""

    def __init__(self, policy: Policy, source: RolloutSource, target: Target, rng: torch.Generator) -> None:
        self.policy, self.source, self.target, self.rng = policy, source, target, rng

    def sample(self, prompt: Prompt, count: int, acceptance: float) -> list[str]:
        """Return `count` responses. A pilot sample sets the ceiling C so that about `acceptance` of draws are kept."""
        _, log_weights = self._propose(prompt, PILOT_SAMPLES)
        if not (log_weights > -math.inf).any():
            raise TrimtabError(
                f"None of {PILOT_SAMPLES} responses to {prompt.content!r} meets the constraints. "
                "Tune for longer, or on prompts like this one."
            )
        log_ceiling = highest_ceiling(log_weights, acceptance)
        return self.sample_below(prompt, count, log_ceiling, acceptance_rate(log_weights, log_ceiling))

    def sample_below(self, prompt: Prompt, count: int, log_ceiling: float, expected_rate: float) -> list[str]:
        accepted: list[str] = []
        draws = 0
        while len(accepted) < count:
            if draws > MAX_DRAWS_FACTOR * count / expected_rate:
                raise TrimtabError(
                    f"Only {len(accepted)} of {draws} responses to {prompt.content!r} were accepted. "
                    "Raise the acceptance rate."
                )
            size = min(math.ceil((count - len(accepted)) / expected_rate), self.policy.generation.rows_at_once)
            texts, log_weights = self._propose(prompt, size)
            kept = torch.rand(size, generator=self.rng).log() < log_weights - log_ceiling
            accepted += [text for text, keep in zip(texts, kept.tolist(), strict=True) if keep]
            draws += size
        return accepted[:count]

    def _propose(self, prompt: Prompt, count: int) -> tuple[list[str], Tensor]:
        rollouts = self.source.roll_out(self.policy, [prompt] * count, self.rng)
        log_score = self.target.log_score(rollouts, self.target.features(rollouts))
        return rollouts.texts, log_score - rollouts.logp.sum(1).cpu()
