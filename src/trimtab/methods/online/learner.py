"""What all policy-gradient methods share: rollouts, the KL coefficient, minibatches and the clipped loss."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trimtab.distributed import ranks
from trimtab.methods.base import PolicyLearner, Task
from trimtab.methods.online import GroupSettings, OnlineSettings
from trimtab.models.policy import PolicyOutput, Trajectories
from trimtab.rollouts.source import Reading, Rollouts, prompt_rows, sample_table
from trimtab.sampling.sampler import AT_LENGTH_LIMIT
from trimtab.tracking.events import FreshSamples
from trimtab.training.loop import Step

log = logging.getLogger(__name__)

NEGATIVE_KL_STEPS = 8
KL_SPACING = 8  # with kl_coef 0 the KL is only logged and checked, so it is computed for one row in so many


@dataclass(frozen=True)
class Experience(Rollouts):
    advantages: Tensor  # one a token or one a row, as the method has it


def clipped_loss(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    ratio = log_ratio.clamp(max=20).exp()  # a whole response's ratio can overflow
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def adapted_kl_coef(kl_coef: Tensor, kl: Tensor, target: float, share_of_horizon: float) -> Tensor:
    return kl_coef * (1 + (kl / target - 1).clamp(-0.2, 0.2) * share_of_horizon)


def leave_one_out(returns: Tensor) -> Tensor:
    """Subtract from each return the mean of the others in its group: [groups, k]."""
    others = (returns.sum(1, keepdim=True) - returns) / (returns.shape[1] - 1)
    return returns - others


def tied_groups(rewards: Tensor, size: int) -> Tensor:
    """Return whether each group's rewards are all equal, in which case they teach nothing."""
    return torch.stack([group.min() == group.max() for group in rewards.split(size)])


def without_gain_from_cuts(rewards: Tensor, is_cut: Tensor, mask: bool) -> Tensor:
    """Give a cut response at most the mean reward of its group's whole ones, or with `mask` just that: [groups, k]."""
    whole = rewards.masked_fill(is_cut, torch.nan).nanmean(1, keepdim=True)
    if mask:
        return rewards.where(~is_cut, whole.nan_to_num())
    return rewards.where(~is_cut, rewards.fmin(whole))  # if all are cut, their own rewards are all there is to go by


class OnlineLearner(PolicyLearner[Experience]):
    settings: OnlineSettings
    kl_coef: Tensor
    negative_kl_steps: Tensor

    def __init__(self, task: Task, settings: OnlineSettings) -> None:
        super().__init__()
        self.policy, self.prompts, self.settings, self.steps = task.policy, task.prompts, settings, settings.steps
        self.reference, self.kl_price = task.policy.reference(), settings.kl_coef
        reference = self.reference if settings.kl_coef else None
        self.source = task.source(reference, settings.tokens_a_pass, settings.samples_per_prompt)
        self.register_buffer("kl_coef", torch.tensor(settings.kl_coef, dtype=torch.float64))
        self.register_buffer("negative_kl_steps", torch.tensor(0))
        self.kept_pass: PolicyOutput | None = None

    def experience(self, rollouts: Rollouts) -> Experience:
        """Give the rollouts their advantages."""
        raise NotImplementedError

    def prepared(self, minibatch: Experience) -> Experience:
        """What must be computed over a whole minibatch, before it is split."""
        return minibatch

    def refilled(self, rollouts: Rollouts, step: Step) -> Rollouts:
        """Replace rollouts that would teach nothing."""
        return rollouts

    def importance(self, batch: Experience) -> Tensor:
        return batch.token_importance if self.settings.importance == "token" else batch.importance[:, None]

    def roll_out(self, rows: list[int], step: Step, read: Reading | None = None) -> Rollouts:
        settings, codec = self.settings, self.policy.codec
        rollouts = self.source.roll_out(self.policy, [self.prompts[row] for row in rows], step.rng, read)
        if settings.cut_off == "keep" or self.source.generation.stop:  # a missing stop has a reward of its own
            return rollouts
        # A model that merely continues a text is meant to run to the limit.
        cut = [
            ending in AT_LENGTH_LIMIT and bool(episode or codec.is_chat(prompt.content))
            for prompt, ending, episode in zip(rollouts.prompts, rollouts.endings, rollouts.episodes, strict=True)
        ]
        size = settings.samples_per_prompt
        shape = (-1, size if size > 1 and len(rows) % size == 0 else len(rows))
        is_cut = torch.tensor(cut, device=rollouts.rewards.device).view(shape)
        rewards = without_gain_from_cuts(rollouts.rewards.view(shape), is_cut, settings.cut_off == "mask")
        return replace(rollouts, rewards=rewards.flatten())

    def forward(self, batch: Experience) -> PolicyOutput:
        """Run the policy for a loss. If this batch is the whole step, reuse the pass that `_read` kept."""
        kept, self.kept_pass = self.kept_pass, None
        return kept if kept and len(kept.logp) == len(batch.logp) else self.policy(batch)

    def batches(self, step: Step) -> Iterator[Experience]:
        settings = self.settings
        rows = prompt_rows(len(self.prompts), step, settings.batch_size, settings.samples_per_prompt)
        rollouts = self.roll_out(rows, step, self._read)
        kl = self._kl(rollouts)
        step.emit(FreshSamples(step.number, sample_table(rollouts, reward=rollouts.rewards, kl=kl)))
        step.log(**rollouts.summary() | {"kl": kl.nanmean()}, reward=rollouts.rewards.mean(), kl_coef=self.kl_coef)
        if settings.samples_per_prompt > 1:
            step.log(tied_groups=tied_groups(rollouts.rewards, settings.samples_per_prompt).double().mean())

        experience = self.experience(self.refilled(rollouts, step))
        for _ in range(settings.epochs):
            for part in torch.randperm(len(rows), generator=step.rng).tensor_split(settings.minibatches):
                yield self.prepared(experience.take(sorted(part.tolist())))  # sorted, to share prompts
        self._track_kl(kl.nanmean().cpu())

    def describe_target(self) -> dict[str, Any] | None:
        return {"beta": float(self.kl_coef), "coefficients": [], "pointwise": []} if self.kl_coef else None

    def _read(self, samples: Trajectories, budget: int) -> PolicyOutput:
        """The forward pass of `Rollouts.reread`. If the first update would repeat it, keep it with its graph."""
        passes = ranks.world_size * len(ranks.micro_batches(self.policy.sizes(samples), budget))
        if passes > 1 or self.settings.minibatches > 1:
            return self.policy.read(samples, budget)
        self.kept_pass = self.policy(samples)
        return PolicyOutput(self.kept_pass.logp.detach(), self.kept_pass.values.detach())

    def _kl(self, rollouts: Rollouts) -> Tensor:
        """Check and return each response's KL from the reference, with NaN where it was not computed."""
        count = len(rollouts.texts)
        spacing = 1 if self.settings.kl_coef else KL_SPACING
        read = rollouts.take(range(0, count, spacing))
        if not self.settings.kl_coef:
            read = read.with_reference(self.reference, self.settings.tokens_a_pass)
        read.check_kl(self.settings.max_token_kl)
        kl = torch.full_like(rollouts.rewards, torch.nan)
        kl[::spacing] = read.kl.sum(1)
        return kl

    def _track_kl(self, kl: Tensor) -> None:
        if target := self.settings.kl_target:
            share = self.settings.batch_size / self.settings.kl_horizon
            self.kl_coef = adapted_kl_coef(self.kl_coef, kl, target, share)
        self.negative_kl_steps = (self.negative_kl_steps + 1) * (kl < -0.01)
        if self.negative_kl_steps == NEGATIVE_KL_STEPS:
            log.warning(
                "The KL has been below zero for %d steps, so the samples may not follow the policy. "
                "Try precision: fp32.",
                NEGATIVE_KL_STEPS,
            )


class GroupLearner(OnlineLearner):
    """A method that compares the responses to one prompt, and gives each of them one advantage."""

    settings: GroupSettings

    def __init__(self, task: Task, settings: GroupSettings) -> None:
        super().__init__(task, settings)
        # With one update for each batch the ratio is 1, so only a KL term would need a second pass in bf16.
        if self.policy.bf16 and not settings.kl_coef and settings.epochs == settings.minibatches == 1:
            self.source = replace(self.source, needs_exact_logp=False)

    def log_ratios(self, logp: Tensor, batch: Experience) -> Tensor:
        return logp - (batch.logp if self.source.needs_exact_logp else logp.detach())

    def advantages(self, rollouts: Rollouts) -> Tensor:
        """Return each response's advantage: [groups, samples per prompt]."""
        raise NotImplementedError

    def refilled(self, rollouts: Rollouts, step: Step) -> Rollouts:
        """DAPO's dynamic sampling, but only while most groups are tied, since each draw costs a round of sampling."""
        settings, size = self.settings, self.settings.samples_per_prompt
        for _ in range(settings.refills * settings.skip_tied_groups):
            tied = tied_groups(rollouts.rewards, size).repeat_interleave(size)
            if tied.sum() <= len(tied) / 2:
                break
            rows = torch.randint(len(self.prompts), (int(tied.sum()) // size,), generator=step.rng)
            fresh = self.roll_out(rows.repeat_interleave(size).tolist(), step)
            rollouts, self.kept_pass = rollouts.take((~tied).nonzero().flatten().tolist()).joined(fresh), None
        if settings.refills and settings.skip_tied_groups:
            step.log(tied_after_refills=tied_groups(rollouts.rewards, size).double().mean())
        return rollouts

    def experience(self, rollouts: Rollouts) -> Experience:
        advantages = self.advantages(rollouts)
        if self.settings.skip_tied_groups:  # rounding can leave theirs just off zero
            advantages[tied_groups(rollouts.rewards, self.settings.samples_per_prompt)] = 0
        return Experience(**vars(rollouts), advantages=advantages.flatten())

    def prepared(self, minibatch: Experience) -> Experience:
        if not self.settings.skip_tied_groups:
            return minibatch
        # If all are tied, one row stays, so that the optimiser still takes its step with a gradient of zero.
        kept = minibatch.take(minibatch.advantages.nonzero().flatten().tolist() or [0])
        if len(kept.logp) < len(minibatch.logp):
            self.kept_pass = None  # it is of no use now, and would hold its memory through the next pass
        # The loop averages over the kept rows alone. Scaling down gives the gradient of the whole minibatch.
        share = float(self.weights(kept).sum()) / float(self.weights(minibatch).sum())
        return replace(kept, advantages=kept.advantages * share)
