"""Group relative policy optimisation (Shao et al. 2024), averaged over all tokens of the batch.

The KL is a term of the loss, not of the reward, so GRPO does not converge to the optimum of the KL-penalised reward.
"""

from torch import Tensor

from trimtab.methods.online.learner import Experience, GroupLearner, clipped_loss
from trimtab.rollouts.source import Rollouts


def group_advantages(rewards: Tensor) -> Tensor:
    """Standardise the rewards within each group: [groups, k]."""
    return (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)


def k3(logp: Tensor, reference_logp: Tensor) -> Tensor:
    """Return Schulman's k3 estimate of the KL, exp(u) - u - 1. Above u = 10 it is linear, to avoid overflow."""
    u = reference_logp - logp
    bounded = u.clamp(max=10)
    return bounded.exp() * (1 + u - bounded) - u - 1


class GRPO(GroupLearner):
    def advantages(self, rollouts: Rollouts) -> Tensor:
        return group_advantages(rollouts.rewards.view(-1, self.settings.samples_per_prompt))

    def loss(self, batch: Experience) -> dict[str, Tensor]:
        logp = self.forward(batch).logp
        actor = clipped_loss(logp - batch.logp, batch.advantages[:, None], self.settings.clip)
        penalty = float(self.kl_coef) * k3(logp, batch.reference_logp)
        return {"loss": batch.importance[:, None] * (actor + penalty)}

    def weights(self, batch: Experience) -> Tensor:
        return batch.sampled
