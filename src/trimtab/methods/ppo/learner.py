"""PPO with a per-token KL penalty (Ziegler et al. 2019).

It departs from the original in two ways. Rewards are not whitened, because that favours long responses when lengths
vary. Tokens after a stop token are left out of the loss.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trimtab.data.batching import next_values, pad_to_mask, weighted_mean
from trimtab.methods.online.learner import Experience, OnlineLearner, clipped_loss, leave_one_out
from trimtab.methods.ppo import PPOSettings
from trimtab.rollouts.source import Rollouts


@dataclass(frozen=True)
class WithReturns(Experience):
    returns: Tensor  # [rows, longest], the value head's targets


def token_rewards(rewards: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Return per-token rewards, [rows, longest]: a KL penalty on every token, plus the reward on the last."""
    last = mask & ~next_values(mask)
    return last * rewards[:, None] - kl_coef * kl


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Return generalised advantage estimates. Rewards and values are [rows, longest], zero at the padding."""
    advantages = rewards + gamma * next_values(values) - values
    for token in reversed(range(advantages.shape[1] - 1)):
        advantages[:, token] += gamma * lam * advantages[:, token + 1]
    return advantages


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    centred = values - weighted_mean(values, mask)
    return centred * torch.rsqrt(weighted_mean(centred**2, mask) + 1e-8) * mask


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2


class PPO(OnlineLearner):
    settings: PPOSettings

    def experience(self, rollouts: Rollouts) -> WithReturns:
        scores = rollouts.rewards
        if self.settings.group_baseline:  # it knows a prompt's worth from the first step, unlike the value head
            penalties = float(self.kl_coef) * rollouts.kl.sum(1)
            groups = (scores - penalties).view(-1, self.settings.samples_per_prompt)
            scores = leave_one_out(groups).flatten() + penalties  # which are then paid token by token
        # Time passes from one sampled token to the next, so those are moved together and then put back.
        sampled = rollouts.sampled
        packed = torch.arange(sampled.shape[1], device=sampled.device) < sampled.sum(1, keepdim=True)
        kl, values = (pad_to_mask(each[sampled], packed) for each in (rollouts.kl, rollouts.values))
        rewards = token_rewards(scores, kl, packed, float(self.kl_coef))
        advantages = pad_to_mask(gae(rewards, values, self.settings.gamma, self.settings.gae_lambda)[packed], sampled)
        return WithReturns(**vars(rollouts), advantages=advantages, returns=advantages + rollouts.values)

    def prepared(self, minibatch: Experience) -> Experience:
        return replace(minibatch, advantages=whiten(minibatch.advantages, minibatch.sampled))

    def loss(self, batch: Experience) -> dict[str, Tensor]:
        assert isinstance(batch, WithReturns)
        settings, importance = self.settings, self.importance(batch)
        logp, values = self.forward(batch)
        log_ratio = logp - batch.logp
        actor = importance * clipped_loss(log_ratio, batch.advantages, settings.clip, settings.clip_high)
        critic = importance * value_loss(values, batch.values, batch.returns, settings.value_clip)
        clipped = ((log_ratio.expm1() < -settings.clip) | (log_ratio.expm1() > settings.clip_high)).float()
        return {"loss": actor + settings.value_coef * critic, "value_loss": critic, "clipped": clipped}

    def weights(self, batch: Experience) -> Tensor:
        return batch.sampled
