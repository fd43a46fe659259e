"""Sample trajectories, score them, and read them with the frozen reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trimtab.config.core import Generation
from trimtab.data.batching import INFERENCE_TOKENS
from trimtab.data.content import Prompt
from trimtab.errors import TrimtabError
from trimtab.models.policy import Policy
from trimtab.sampling.sampler import Reading, Samples, WeightedSamples, sample_for_ratios
from trimtab.scorers.base import Scorer
from trimtab.scorers.scoring import score_in_detail
from trimtab.training.loop import Step
from trimtab.training.randomness import shuffled


@dataclass(frozen=True)
class Rollouts(WeightedSamples):
    reference_logp: Tensor  # [rows, longest]
    rewards: Tensor  # [rows], zero without a reward
    reward_details: list[dict[str, float]]  # each row's raw reward and its parts, by their metrics' names

    @property
    def kl(self) -> Tensor:
        """Each token's term of KL(policy || reference): [rows, longest]."""
        return self.logp - self.reference_logp

    def check_kl(self, limit: float) -> None:
        if not (kl := float(self.kl.sum() / self.sampled.sum())) <= limit:
            raise TrimtabError(
                f"The KL from the base model has run away to {kl:.3g} nats a token, past policy.max_token_kl. "
                "Lower policy.learning_rate, or raise policy.kl_coef."
            )

    def reward_columns(self) -> dict[str, Tensor]:
        """Return the raw reward and its parts, with NaN where one does not apply. One that never does is left out."""
        names = dict.fromkeys(name for row in self.reward_details for name in row)
        columns = {name: [row.get(name, math.nan) for row in self.reward_details] for name in names}
        return {
            name: torch.tensor(values, dtype=torch.float64)
            for name, values in columns.items()
            if not all(map(math.isnan, values))
        }

    def summary(self) -> dict[str, Tensor]:
        return {
            "kl": self.kl.sum(1).mean(),
            "entropy": -self.logp.sum(1).mean(),
            "length": self.sampled.sum(1).double().mean(),
            "finished": self.finished.double().mean(),
            **({"sampler_gap": self.gaps.sum() / self.sampled.sum()} if self.gaps.any() else {}),
            **{name: values.nanmean() for name, values in self.reward_columns().items()},
        }


@dataclass(frozen=True)
class RolloutSource:
    """What stays fixed while a policy learns. Each trajectory is one turn: a subclass's `sample` may add more."""

    reference: Policy
    reward: Scorer | None
    budget: int = INFERENCE_TOKENS

    def roll_out(
        self, policy: Policy, prompts: Sequence[Prompt], rng: torch.Generator, read: Reading | None = None
    ) -> Rollouts:
        samples = self.sample(policy, prompts, rng, read)
        reference_logp = samples.logp if policy is self.reference else self.reference.read(samples, self.budget).logp
        rewards, details = samples.logp.new_zeros(len(prompts)), [dict[str, float]()] * len(prompts)
        if self.reward:
            rewards, details = rewards_of(self.reward, samples, policy.generation)
        return Rollouts(
            **vars(samples), reference_logp=reference_logp, rewards=rewards.to(samples.logp), reward_details=details
        )

    def sample(
        self, policy: Policy, prompts: Sequence[Prompt], rng: torch.Generator, read: Reading | None
    ) -> WeightedSamples:
        return sample_for_ratios(policy, prompts, rng, self.budget, read)


def rewards_of(reward: Scorer, samples: Samples, generation: Generation) -> tuple[Tensor, list[dict[str, float]]]:
    scores, details = score_in_detail(reward, samples)
    return scores.where(samples.finished, generation.missing_stop_reward) if generation.stop else scores, details


def prompt_rows(count: int, step: Step, batch_size: int, samples_per_prompt: int) -> list[int]:
    """For each response of this step, which of `count` prompts it answers. Groups are consecutive."""
    groups = -(-batch_size // samples_per_prompt)
    rows = shuffled(count, step.seed, (step.number - 1) * groups, step.number * groups)
    return [row for row in rows for _ in range(samples_per_prompt)][:batch_size]


def sample_table(samples: Samples, **columns: Tensor) -> list[dict[str, Any]]:
    """A missing score is None, since JSON has no NaN."""
    measured = {name: [None if math.isnan(cell) else cell for cell in each.tolist()] for name, each in columns.items()}
    return [
        {"prompt": prompt.content, "response": text, **{name: measured[name][row] for name in measured}}
        for row, (prompt, text) in enumerate(zip(samples.prompts, samples.texts, strict=True))
    ]


def draw_prompts(prompts: Sequence[Prompt], count: int, seed: int) -> list[Prompt]:
    """No prompt comes twice until all have come once. Repeats lie together, so they are computed once."""
    return [prompts[row] for row in sorted(shuffled(len(prompts), seed, 0, count))]
