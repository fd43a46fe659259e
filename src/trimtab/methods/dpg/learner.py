"""f-divergence distributional policy gradients (Go et al. 2023): move a policy toward a target distribution.

p is the normalised target, pi the policy, and q the proposal that is sampled: pi itself, or a frozen copy of it with
`offline: true`. JS has its usual factor of 1/2. The baseline is the previous step's mean pseudo-reward.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trimtab.errors import InputError
from trimtab.methods.base import PolicyLearner, Task
from trimtab.methods.dpg import Divergence, DPGSettings
from trimtab.methods.dpg.dual_ascent import DualAscent
from trimtab.methods.dpg.estimators import DIVERGENCES, RunningZ, effective_sample_size, moment
from trimtab.methods.target import Target
from trimtab.models.memory import Memory
from trimtab.models.policy import Trajectories
from trimtab.rollouts.source import Rollouts, prompt_rows, sample_table
from trimtab.tracking.events import FreshSamples, ProposalUpdated
from trimtab.training.loop import Step
from trimtab.training.randomness import shuffled

log = logging.getLogger(__name__)

MIN_SAMPLES_FOR_Z = 64
CALIBRATION_PROMPTS = 16


@dataclass(frozen=True)
class WeightedResponses(Trajectories):
    weights: Tensor  # [rows]; each multiplies a response's log-probability in the loss


def weighted_pseudo_rewards(divergence: Divergence, log_p: Tensor, log_pi: Tensor, log_q: Tensor) -> Tensor:
    """Return each sample's pseudo-reward, -f'(pi / p) for the divergence's f, times its importance pi / q."""
    gap, importance = log_pi - log_p, (log_pi - log_q).exp()
    match divergence:
        case "forward_kl":
            return (log_p - log_q).exp()
        case "reverse_kl":
            return importance * -(gap + 1)
        case "tv":
            return importance * -gap.sign() / 2
        case "js":
            return importance * (F.softplus(-gap) - math.log(2)) / 2


class DPG(PolicyLearner[WeightedResponses]):
    settings: DPGSettings
    baseline: Tensor
    lead: Tensor  # the proposal's divergence from the target minus the policy's, summed since the last review
    proposal_updates: Tensor

    def __init__(self, task: Task, settings: DPGSettings) -> None:
        super().__init__()
        self.policy, self.settings, self.steps, self.features = task.policy, settings, settings.steps, task.features
        rows = shuffled(len(task.prompts), task.seed, 0, len(task.prompts))
        self.prompts = [task.prompts[row] for row in rows[: settings.max_prompts]]
        if len(self.prompts) < len(rows):
            log.warning("DPG tunes on %d of the %d prompts: policy.max_prompts.", len(self.prompts), len(rows))
        if len(self.prompts) > CALIBRATION_PROMPTS and settings.samples_per_prompt < 2:
            raise InputError("One response cannot estimate its prompt's Z. Set policy.samples_per_prompt to 2 or more.")
        self.divergence = settings.divergence_for([constraint.moment for constraint in task.constraints])
        self.reference = task.policy.reference()
        self.source = task.source(self.reference, settings.tokens_a_pass)
        self.proposal = task.policy.frozen_copy() if settings.offline else task.policy
        self.target = Target(task.constraints, settings.beta)
        self.dual = DualAscent(len(task.constraints), 0 if settings.offline else settings.dual_rate)
        self.z = RunningZ(len(self.prompts))
        for name in ("baseline", "lead", "proposal_updates"):
            self.register_buffer(name, torch.zeros((), dtype=torch.float64))

    def batches(self, step: Step) -> Iterator[WeightedResponses]:
        settings = self.settings
        if step.number == 1:
            self._calibrate(step)
        rows = torch.tensor(prompt_rows(len(self.prompts), step, settings.batch_size, settings.samples_per_prompt))
        rollouts = self.source.roll_out(self.proposal, [self.prompts[row] for row in rows.tolist()], step.rng)
        rollouts.check_kl(settings.max_token_kl)
        features = self.target.features(rollouts)
        log_score, log_q = self.target.log_score(rollouts, features), _log_density(rollouts)
        self.z.add(rows, log_score - log_q)
        correction = self.dual.log_tilt(self.target.excess(features))

        usable = self.z.log_z[rows] > -math.inf  # Z is 0 until one of the prompt's samples meets the constraints
        step.log(skipped=(~usable).sum(), z=self.z.mean())
        if not usable.any():
            return
        log_p, log_q = (log_score - self.z.log_z[rows])[usable], log_q[usable]
        rollouts, features = rollouts.take(usable.nonzero().flatten().tolist()), features[usable]
        logp = self.policy.read(rollouts, self.source.budget).logp if settings.offline else rollouts.logp
        log_pi = _sequence_logp(logp)
        self._measure(step, rollouts, features, log_p, log_pi, log_q)

        pseudo_rewards = weighted_pseudo_rewards(self.divergence, log_p + correction[usable], log_pi, log_q)
        weights = pseudo_rewards - (log_pi - log_q).exp() * self.baseline
        if settings.baseline:
            self.baseline = pseudo_rewards.mean()
        # Samples of zero weight have no gradient, so the backward pass skips them.
        if nonzero := weights.nonzero().flatten().tolist():
            weights = (weights * len(nonzero) / len(weights)).to(rollouts.logp)
            tokens, mask, sampled = rollouts.tokens, rollouts.mask, rollouts.sampled
            yield WeightedResponses(rollouts.prompts, tokens, mask, weights, sampled=sampled).take(nonzero)

        if settings.offline:
            distance = DIVERGENCES[settings.proposal_metric]
            self._review_proposal(step, (distance(log_p, log_q, log_q) - distance(log_p, log_pi, log_q)).mean())

    def loss(self, batch: WeightedResponses) -> dict[str, Tensor]:
        return {"loss": -batch.weights * self.policy(batch).logp.sum(1)}

    def describe_target(self) -> dict[str, Any]:
        fitted = {"coefficients": self.target.coefficients.tolist(), "pointwise": self.target.pointwise.tolist()}
        return {"beta": self.settings.beta, **fitted}

    @staticmethod
    def extra_bytes(settings: DPGSettings, memory: Memory) -> float:
        return memory.copy() * (2 if settings.offline else 1)  # the reference, and the proposal

    def _calibrate(self, step: Step) -> None:
        """Fit the target's coefficients and make a first estimate of Z, from the base model's samples."""
        prompts = self.prompts[:CALIBRATION_PROMPTS]
        count = len(prompts)
        each = max(MIN_SAMPLES_FOR_Z, self.settings.calibration_samples // count)
        drawn = [self.source.roll_out(self.reference, [prompt] * each, step.rng) for prompt in prompts]
        features = torch.stack([self.target.features(rollouts) for rollouts in drawn])
        rewards = torch.stack([rollouts.rewards for rollouts in drawn])
        self.target.fit(features, rewards)
        self.dual.calibrate(self.target.excess(features).flatten(0, 1))
        if self.divergence == "reverse_kl" and self.target.pointwise.any():
            raise InputError("Reverse KL is infinite under a pointwise constraint. Choose another divergence.")
        self.z.add(torch.arange(count).repeat_interleave(each), self.target.log_tilt(features, rewards).flatten())

    def _review_proposal(self, step: Step, lead: Tensor) -> None:
        self.lead += lead
        if step.number % self.settings.proposal_every == 0:
            if self.lead > 0:
                self.proposal.load_state_dict(self.policy.state_dict())
                self.proposal_updates += 1
                step.emit(ProposalUpdated(step.number))
            self.lead.zero_()
        step.log(proposal_updates=self.proposal_updates)

    def _measure(
        self, step: Step, rollouts: Rollouts, features: Tensor, log_p: Tensor, log_pi: Tensor, log_q: Tensor
    ) -> None:
        """Log divergences and feature means. This runs before the update, so the samples are still unseen."""
        log_base = _sequence_logp(rollouts.reference_logp)
        terms = {"kl": DIVERGENCES["kl"](log_pi, log_base, log_q)}
        for name, divergence in DIVERGENCES.items():
            terms[f"target_{name}"] = divergence(log_p, log_pi, log_q)
            terms[f"proposal/target_{name}"] = divergence(log_p, log_q, log_q)
            if self.settings.track_base:
                terms[f"base_{name}"] = divergence(log_pi, log_base, log_q)

        measured = {c.feature.name: features[:, index] for index, c in enumerate(self.target.constraints)}
        measured |= {feature.name: feature.of(rollouts) for feature in self.features}
        if "reward" in rollouts.scores:
            measured["reward"] = rollouts.rewards.cpu()
        for name, values in measured.items():
            terms[name], terms[f"proposal/{name}"] = moment(values, log_pi, log_q), values
        step.log(**rollouts.summary() | {name: term.mean() for name, term in terms.items()})
        multipliers = zip(self.target.constraints, self.target.coefficients + self.dual.multipliers, strict=True)
        step.log(**{f"coefficient/{constraint.feature.name}": value for constraint, value in multipliers})
        step.log(effective_samples=effective_sample_size(log_p - log_q))
        step.emit(FreshSamples(step.number, sample_table(rollouts, **measured)))


def _log_density(rollouts: Rollouts) -> Tensor:
    """Return log q. An engine such as vLLM draws from slightly other probabilities than the model's own."""
    return _sequence_logp(rollouts.logp) - rollouts.importance.double().log().cpu()


def _sequence_logp(logp: Tensor) -> Tensor:
    return logp.double().sum(1).cpu()
