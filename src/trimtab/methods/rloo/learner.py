"""REINFORCE with a leave-one-out baseline (Ahmadian et al. 2024). A whole response is one action."""

from torch import Tensor

from trimtab.methods.online.learner import Experience, GroupLearner, clipped_loss, leave_one_out
from trimtab.rollouts.source import Rollouts


class RLOO(GroupLearner):
    def advantages(self, rollouts: Rollouts) -> Tensor:
        returns = rollouts.rewards - float(self.kl_coef) * rollouts.kl.sum(1)
        return leave_one_out(returns.view(-1, self.settings.samples_per_prompt))

    def loss(self, batch: Experience) -> dict[str, Tensor]:
        # On fresh samples the ratio is 1, and this has the gradient of -advantage * log pi.
        settings, log_ratios = self.settings, self.log_ratios(self.forward(batch).logp, batch)
        # The importance weights scale each token's gradient, and leave the ratio as it is.
        log_ratio = (log_ratios.detach() + self.importance(batch) * (log_ratios - log_ratios.detach())).sum(1)
        return {"loss": clipped_loss(log_ratio, batch.advantages, settings.clip, settings.clip_high)}
