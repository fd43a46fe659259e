"""Group relative policy optimisation (Shao et al. 2024), averaged over all tokens of the batch.

Its other losses are GSPO (Zheng et al. 2025), which averages over responses, and CISPO (MiniMax 2025).
The KL is a term of the loss, not of the reward, so GRPO does not converge to the optimum of the KL-penalised reward.
"""

from torch import Tensor

from trimtab.methods.grpo import GRPOSettings
from trimtab.methods.online.learner import Experience, GroupLearner, clipped_loss
from trimtab.rollouts.source import Rollouts


def group_advantages(rewards: Tensor, scale: str = "group") -> Tensor:
    """Centre the rewards within each group, and scale them: [groups, k]."""
    centred = rewards - rewards.mean(1, keepdim=True)
    if scale == "none":
        return centred
    return centred / ((rewards.std(1, keepdim=True) if scale == "group" else rewards.std()) + 1e-4)


def cispo_loss(logp: Tensor, log_ratio: Tensor, advantages: Tensor, clip_high: float) -> Tensor:
    """The ratio is a capped weight, so a token that has moved far still has a gradient."""
    return -log_ratio.detach().exp().clamp(max=1 + clip_high) * advantages * logp


def response_ratio(log_ratio: Tensor, sampled: Tensor) -> Tensor:
    """Return GSPO's log-ratio, the mean over the response, at each token. Its gradient is the token's own."""
    mean = log_ratio.sum(1, keepdim=True) / sampled.sum(1, keepdim=True)
    return mean.detach() + log_ratio - log_ratio.detach()


def k3(logp: Tensor, reference_logp: Tensor) -> Tensor:
    """Return Schulman's k3 estimate of the KL, exp(u) - u - 1. Above u = 10 it is linear, to avoid overflow."""
    u = reference_logp - logp
    bounded = u.clamp(max=10)
    return bounded.exp() * (1 + u - bounded) - u - 1


class GRPO(GroupLearner):
    settings: GRPOSettings

    def advantages(self, rollouts: Rollouts) -> Tensor:
        settings = self.settings
        return group_advantages(rollouts.rewards.view(-1, settings.samples_per_prompt), settings.scale_rewards)

    def loss(self, batch: Experience) -> dict[str, Tensor]:
        settings, logp, advantages = self.settings, self.forward(batch).logp, batch.advantages[:, None]
        log_ratio = self.log_ratios(logp, batch)
        if settings.loss == "gspo":
            log_ratio = response_ratio(log_ratio, batch.sampled)
        if settings.loss == "cispo":
            actor = cispo_loss(logp, log_ratio, advantages, settings.clip_high)
        else:
            actor = clipped_loss(log_ratio, advantages, settings.clip, settings.clip_high)
        penalty = float(self.kl_coef) * k3(logp, batch.reference_logp)
        return {"loss": self.importance(batch) * (actor + penalty)}

    def weights(self, batch: Experience) -> Tensor:
        sampled = batch.sampled
        return sampled / sampled.sum(1, keepdim=True) if self.settings.loss == "gspo" else sampled
