"""Implicit language Q-learning (Snell et al. 2022): learn offline from texts with per-token rewards.

One trunk feeds the language-model head and the heads of `models.steering`. Those are narrower than the
paper's, start at zero and have their own learning rate, since they are all that starts untrained.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trimtab.methods.masked import next_values
from trimtab.methods.settings import ILQLSettings
from trimtab.models.batching import pad, spread
from trimtab.models.policy import Policy, Responses
from trimtab.models.steering import Steering
from trimtab.models.text import Prompt
from trimtab.models.vocabulary import token_logprobs
from trimtab.training.loop import Method, Step
from trimtab.training.randomness import shuffled


class Episode(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    rewards: list[float]  # one for each of `tokens`


@dataclass(frozen=True)
class Episodes(Responses):
    rewards: Tensor  # [rows, longest]


def expectile_loss(gap: Tensor, tau: float) -> Tensor:
    return torch.where(gap >= 0, tau, 1 - tau) * gap**2


class ILQL(Method[Episodes]):
    settings: ILQLSettings

    def __init__(
        self,
        policy: Policy,
        episodes: Sequence[Episode],
        settings: ILQLSettings,
        seed: int,
        sweep: Callable[[int], object] = lambda step: None,
    ) -> None:
        super().__init__()
        self.policy, self.episodes, self.settings, self.steps = policy, episodes, settings, settings.steps
        self.sweep = sweep
        beta = max(settings.betas) if settings.beta is None else settings.beta  # until the sweep chooses
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            heads = Steering(
                policy.width, policy.vocabulary, hidden=settings.head_width, beta=beta, top_k=settings.top_k
            )
        self.heads = policy.steering = heads.to(policy.device, policy.lm.dtype)

    def batches(self, step: Step) -> Iterator[Episodes]:
        settings, size = self.settings, self.settings.batch_size
        rows = shuffled(len(self.episodes), step.seed, (step.number - 1) * size, step.number * size)
        episodes = [self.episodes[row] for row in rows]
        tokens, mask = pad([episode.tokens for episode in episodes], self.policy.device)
        rewards = torch.tensor([reward for episode in episodes for reward in episode.rewards])
        prompts = [Prompt("", episode.prompt) for episode in episodes]
        yield Episodes(prompts, tokens, mask, spread(rewards.to(mask.device), mask))

        last = step.number == self.steps
        if step.number % settings.target_every == 0 or last:
            self.heads.update_targets(settings.alpha)
        if step.number % settings.sweep_every == 0 and not last:  # the final sweep follows training
            self.sweep(step.number)

    def loss(self, batch: Episodes) -> dict[str, Tensor]:
        settings, heads, mask = self.settings, self.heads, batch.mask
        states, tokens = self.policy.states(batch), batch.tokens[mask]
        values = heads.v(states).squeeze(-1)
        q_target = (batch.rewards + settings.gamma * next_values(spread(values.detach(), mask)))[mask]
        with torch.no_grad():
            q_bar = torch.minimum(heads.target1.at(states, tokens), heads.target2.at(states, tokens))
        advantages = q_bar - values

        twins = (heads.q1, heads.q2)
        q_loss = torch.stack([(q.at(states, tokens) - q_target) ** 2 for q in twins]).sum(0)
        v_loss = expectile_loss(advantages, settings.tau)
        with self.policy.autocast():
            cql = -torch.stack([token_logprobs(q, states, tokens, self.policy.vocabulary) for q in twins]).sum(0)
        weights = (settings.awac_beta * advantages.detach()).exp()
        lm_loss = -weights * self.policy.logprobs(states, tokens, temperature=1)

        loss = q_loss + v_loss + settings.cql_coef * cql + settings.lm_coef * lm_loss
        terms = {"loss": loss, "q_loss": q_loss, "value_loss": v_loss, "cql_loss": cql, "lm_loss": lm_loss}
        return {name: term.mean() for name, term in terms.items()}

    def count(self, batch: Episodes) -> int:
        return int(batch.mask.sum())

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": list(self.policy.lm.parameters())},
            {"params": list(self.heads.parameters()), "lr": self.settings.head_learning_rate},
        ]
