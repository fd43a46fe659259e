"""Sample trajectories and score them. Training, the monitor, `evaluate` and the gate all get theirs from here."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from trimtab.config.core import Generation
from trimtab.data.batching import INFERENCE_TOKENS
from trimtab.data.content import Prompt
from trimtab.distributed.sharding import gathered_weights
from trimtab.errors import TrimtabError
from trimtab.models.policy import Policy, PolicyOutput, Trajectories
from trimtab.rollouts.environment import Environment
from trimtab.rollouts.turns import converse
from trimtab.sampling.sampler import BUILTIN, Samples, engine_of, sample
from trimtab.scorers.base import Scorer
from trimtab.scorers.scoring import score_columns, with_stand_ins
from trimtab.training.loop import Step
from trimtab.training.randomness import generator, shuffled

MAX_IMPORTANCE = 3.0

Reading = Callable[[Trajectories, int], PolicyOutput]  # a forward pass that stands in for `Policy.read`
Loaders = Mapping[str, Callable[[], Scorer]]  # each gives a scorer, by the name of its metric


@dataclass(frozen=True)
class Rollouts(Samples):
    reference_logp: Tensor  # [rows, longest]; the same as `logp` if there is no reference
    # An engine such as vLLM draws from q, which differs from the policy's own pi by rounding.
    gaps: Tensor  # [rows, longest], log pi - log q
    scores: dict[str, Tensor]  # [rows] by the metric's name, on the CPU, with NaN where a scorer gave none
    rewards: Tensor  # [rows], what training learns from: the score `reward` with stand-ins for NaN, or else zero

    @classmethod
    def unscored(cls, samples: Samples) -> Self:
        """Return them as they are before any model reads them and any scorer scores them."""
        gaps, rewards = torch.zeros_like(samples.logp), samples.logp.new_zeros(len(samples.texts))
        return cls(**vars(samples), reference_logp=samples.logp, gaps=gaps, scores={}, rewards=rewards)

    def reread(self, policy: Policy, budget: int = INFERENCE_TOKENS, read: Reading | None = None) -> Self:
        """Compute `logp` again by a forward pass, where the sampler's own would round differently and bias a ratio."""
        is_other_engine = engine_of(policy) != BUILTIN
        # In bf16, even cached decoding and a full forward pass round differently.
        if not (is_other_engine or (policy.bf16 and policy.samples_own_softmax)):
            return self
        logp, values = (read or policy.read)(self, budget)
        return replace(self, logp=logp, reference_logp=logp, values=values, gaps=(logp - self.logp) * is_other_engine)

    @property
    def importance(self) -> Tensor:
        """min(pi / q, MAX_IMPORTANCE) for each response: [rows]."""
        return self.gaps.sum(1).exp().clamp(max=MAX_IMPORTANCE)

    @property
    def token_importance(self) -> Tensor:
        """The same for each token: [rows, longest]. It is biased, but its noise does not grow with the length."""
        return self.gaps.exp().clamp(max=MAX_IMPORTANCE)

    def with_reference(self, reference: Policy, budget: int = INFERENCE_TOKENS) -> Self:
        """Fill in `reference_logp`, by a forward pass of the model that the KL is measured from."""
        return replace(self, reference_logp=reference.read(self, budget).logp)

    @property
    def kl(self) -> Tensor:
        """Each token's term of KL(policy || reference): [rows, longest]."""
        return self.logp - self.reference_logp

    def check_kl(self, limit: float) -> None:
        if not (kl := float(self.kl.sum() / self.sampled.sum())) <= limit:
            raise TrimtabError(
                f"The KL from the starting model has run away to {kl:.3g} nats a token, past policy.max_token_kl. "
                "Lower policy.learning_rate, or raise policy.kl_coef."
            )

    def summary(self) -> dict[str, Tensor]:
        return {
            "kl": self.kl.sum(1).mean(),
            "entropy": -self.logp.sum(1).mean(),
            "length": self.sampled.sum(1).double().mean(),
            "finished": self.finished.double().mean(),
            **({"sampler_gap": self.gaps.abs().sum() / self.sampled.sum()} if self.gaps.any() else {}),
            **{name: values.mean() for name, values in self.counts().items()},
            **{name: values.nanmean() for name, values in self.scores.items() if name != "reward"},
        }


@dataclass(frozen=True)
class RolloutSource:
    """Training calls `roll_out`. A stage that holds one model at a time calls `sample` on each, and then `score`."""

    generation: Generation
    scorers: Loaders
    reference: Policy | None = None
    budget: int = INFERENCE_TOKENS
    environment: Environment | None = None
    group_size: int = 1  # so many prompts in a row get the same task, if the environment draws one
    task_seed: object = None  # with one, every model gets the same tasks, whatever its own randomness
    needs_exact_logp: bool = True  # whether a loss compares them with those of another forward pass

    def roll_out(
        self, policy: Policy, prompts: Sequence[Prompt], rng: torch.Generator, read: Reading | None = None
    ) -> Rollouts:
        with gathered_weights(policy):
            rollouts = self.sample(policy, prompts, rng)
            if self.needs_exact_logp or engine_of(policy) != BUILTIN:
                rollouts = rollouts.reread(policy, self.budget, read)
        if self.reference and policy is not self.reference:
            rollouts = rollouts.with_reference(self.reference, self.budget)
        return self.score(rollouts)[0]

    def sample(self, policy: Policy, prompts: Sequence[Prompt], rng: torch.Generator) -> Rollouts:
        """Return one turn for each prompt or, in an environment, one conversation."""
        if not self.environment:
            return Rollouts.unscored(sample(policy, prompts, rng))
        tasks = rng if self.task_seed is None else generator("tasks", self.task_seed)
        seeds = torch.randint(2**31, (len(prompts),), generator=tasks).repeat_interleave(self.group_size)
        return Rollouts.unscored(converse(policy, self.environment, prompts, seeds[: len(prompts)].tolist(), rng))

    def score(self, *batches: Rollouts) -> list[Rollouts]:
        """Each scorer is loaded once for all the batches, and let go before the next."""
        scored = list(batches)
        for name, load in self.scorers.items():
            scorer = load()
            scored = [self._scored(rollouts, name, scorer) for rollouts in scored]
            del scorer
        return scored

    def _scored(self, rollouts: Rollouts, name: str, scorer: Scorer) -> Rollouts:
        columns = score_columns(scorer, rollouts)
        if name != "reward":
            return replace(rollouts, scores=rollouts.scores | {name: columns["reward"]})
        if self.generation.stop:
            columns["reward"] = columns["reward"].where(rollouts.finished.cpu(), self.generation.missing_stop_reward)
        rewards = with_stand_ins(columns["reward"], rollouts).to(rollouts.logp)
        return replace(rollouts, scores=rollouts.scores | columns, rewards=rewards)


def loaded(**scorers: Scorer | None) -> Loaders:
    """Return loaders for scorers that stay in memory."""
    return {name: partial(lambda each: each, scorer) for name, scorer in scorers.items() if scorer}


def prompt_rows(count: int, step: Step, batch_size: int, samples_per_prompt: int) -> list[int]:
    """For each response of this step, which of `count` prompts it answers. Groups are consecutive."""
    groups = -(-batch_size // samples_per_prompt)
    rows = shuffled(count, step.seed, (step.number - 1) * groups, step.number * groups)
    return [row for row in rows for _ in range(samples_per_prompt)][:batch_size]


def sample_table(samples: Samples, **columns: Tensor) -> list[dict[str, Any]]:
    """A missing score is None, since JSON has no NaN."""
    measured = {name: [None if math.isnan(cell) else cell for cell in each.tolist()] for name, each in columns.items()}
    return [
        transcript(samples, row) | {name: measured[name][row] for name in measured} for row in range(len(samples.texts))
    ]


def transcript(samples: Samples, row: int) -> dict[str, Any]:
    """Return the prompt and the response. A conversation also has all its `messages`, and why it `ended`."""
    if not (episode := samples.episodes[row]):
        return {"prompt": samples.prompts[row].content, "response": samples.texts[row]}
    prompt = samples.prompts[row].content or episode.prompt
    return {
        "prompt": prompt,
        "response": samples.texts[row],
        "messages": episode.messages,
        "ended": samples.endings[row],
    }


def beside(row: dict[str, Any], suffix: str) -> dict[str, Any]:
    """Rename a transcript's cells, to put them in one row with another model's."""
    return {name + suffix: cell for name, cell in row.items() if name != "prompt"}


def draw_prompts(prompts: Sequence[Prompt], count: int, seed: int) -> list[Prompt]:
    """No prompt comes twice until all have come once. Repeats lie together, so they are computed once."""
    return [prompts[row] for row in sorted(shuffled(len(prompts), seed, 0, count))]
