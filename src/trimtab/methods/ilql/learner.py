"""Implicit language Q-learning (Snell et al. 2022): learn offline from texts with per-token rewards.

One backbone feeds the language-model head and the Q and V heads of steering.py. The Q and V heads are smaller than
the paper's and start at zero. They have their own learning rate, since nothing else starts untrained.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trimtab.data.batching import next_values, pad, pad_to_mask
from trimtab.data.content import Prompt
from trimtab.methods.base import PolicyLearner, Task
from trimtab.methods.ilql import ILQLSettings
from trimtab.methods.ilql.steering import SteeredPolicy
from trimtab.models.memory import Memory
from trimtab.models.policy import Policy, Trajectories
from trimtab.models.vocabulary import token_logprobs
from trimtab.rollouts.source import draw_prompts, sample_table
from trimtab.scorers.scoring import repetition
from trimtab.tracking.events import FreshSamples, Metrics
from trimtab.training.loop import Step
from trimtab.training.randomness import generator, shuffled

Sweep = dict[float, dict[str, float]]  # the metrics of each beta


class Episode(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    rewards: list[float]  # one for each of `tokens`


@dataclass(frozen=True)
class Episodes(Trajectories):
    rewards: Tensor  # [rows, longest]


def expectile_loss(gap: Tensor, tau: float) -> Tensor:
    return torch.where(gap >= 0, tau, 1 - tau) * gap**2


def best_beta(results: Sweep, max_repetition: float) -> float:
    """Return the beta with the top reward among those within `max_repetition`. With no reward, the largest."""
    limit = max(max_repetition, min(result["repetition"] for result in results.values()))
    fluent = [beta for beta, result in results.items() if result["repetition"] <= limit]
    return max(fluent, key=lambda beta: results[beta].get("reward", beta))


class ILQL(PolicyLearner[Episodes]):
    settings: ILQLSettings

    def __init__(self, task: Task, settings: ILQLSettings) -> None:
        super().__init__()
        assert isinstance(task.policy, SteeredPolicy) and task.rows is not None
        self.task, self.policy, self.settings, self.steps = task, task.policy, settings, settings.steps
        self.episodes = task.rows.map(self._episode)
        beta = max(settings.betas) if settings.beta is None else settings.beta  # provisional; `finish` sets it
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(task.seed)
            self.policy.add_heads({"steering": {"hidden": settings.head_width, "beta": beta, "top_k": settings.top_k}})
        assert self.policy.steering
        self.heads = self.policy.steering

    def batches(self, step: Step) -> Iterator[Episodes]:
        settings, size = self.settings, self.settings.batch_size
        rows = shuffled(len(self.episodes), step.seed, (step.number - 1) * size, step.number * size)
        episodes = [self.episodes[row] for row in rows]
        tokens, mask = pad([episode.tokens for episode in episodes], self.policy.device)
        rewards = torch.tensor([reward for episode in episodes for reward in episode.rewards])
        prompts = [Prompt("", episode.prompt) for episode in episodes]
        yield Episodes(prompts, tokens, mask, pad_to_mask(rewards.to(mask.device), mask))

        last = step.number == self.steps
        if step.number % settings.target_every == 0 or last:
            self.heads.update_targets(settings.alpha)
        if step.number % settings.sweep_every == 0 and not last:  # the final sweep follows training
            self._sweep(step.number)

    def loss(self, batch: Episodes) -> dict[str, Tensor]:
        settings, heads, mask = self.settings, self.heads, batch.mask
        states, tokens = self.policy.states(batch), batch.tokens[mask]
        values = heads.v(states).squeeze(-1)
        q_target = (batch.rewards + settings.gamma * next_values(pad_to_mask(values.detach(), mask)))[mask]
        with torch.no_grad():
            q_bar = torch.minimum(heads.target1.at(states, tokens), heads.target2.at(states, tokens))
        advantages = q_bar - values

        q_heads = (heads.q1, heads.q2)
        q_loss = torch.stack([(q.at(states, tokens) - q_target) ** 2 for q in q_heads]).sum(0)
        v_loss = expectile_loss(advantages, settings.tau)
        with self.policy.autocast():
            cql = -torch.stack([token_logprobs(q, states, tokens, self.policy.vocabulary) for q in q_heads]).sum(0)
        weights = (settings.awac_beta * advantages.detach()).exp()
        lm_loss = -weights * self.policy.logprobs(states, tokens, temperature=1)

        loss = q_loss + v_loss + settings.cql_coef * cql + settings.lm_coef * lm_loss
        terms = {"loss": loss, "q_loss": q_loss, "value_loss": v_loss, "cql_loss": cql, "lm_loss": lm_loss}
        return {name: pad_to_mask(term, mask) for name, term in terms.items()}

    def weights(self, batch: Episodes) -> Tensor:
        return batch.mask

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": list(self.policy.lm.parameters())},
            {"params": list(self.heads.parameters()), "lr": self.settings.head_learning_rate},
        ]

    def finish(self, step: int) -> dict[str, float]:
        best = best_beta(self._sweep(step), self.settings.max_repetition)
        self.heads.beta = best if self.settings.beta is None else self.settings.beta
        return {"beta": self.heads.beta}

    @staticmethod
    def extra_bytes(settings: ILQLSettings, memory: Memory) -> float:
        # Two Q heads at 16 bytes a weight, with their gradients and Adam's moments, and their targets at 4.
        return 2 * (16 + 4) * memory.size.vocabulary * settings.head_width

    @staticmethod
    def variants(settings: ILQLSettings, policy: Policy) -> dict[str, AbstractContextManager[None]]:
        return {f"beta_{beta:g}": policy.steered(beta) for beta in settings.betas}

    def _sweep(self, step: int) -> Sweep:
        """Return each beta's mean reward and repetition. All share one seed, so that their comparison is paired."""
        task, results = self.task, {}
        # The held-out prompts are kept for judging the beta that is chosen here.
        prompts = draw_prompts(task.prompts, self.settings.sweep_samples, task.seed)
        for beta in self.settings.betas:
            with self.policy.steered(beta):
                rollouts = task.source(None).roll_out(self.policy, prompts, generator("sweep", ("tuning", task.seed)))
            scores = {name: rollouts.scores[name] for name in rollouts.scores.keys() & {"reward", "reward_raw"}}
            means = {name: values.nanmean().nan_to_num().item() for name, values in scores.items()}
            results[beta] = {**means, "repetition": fmean(map(repetition, rollouts.texts))}
            task.emit(FreshSamples(step, sample_table(rollouts, **scores), table=f"beta_{beta:g}"))
        task.emit(
            Metrics(step, {f"beta_{beta:g}/{name}": results[beta][name] for beta in results for name in results[beta]})
        )
        return results

    def _episode(self, input_ids: list[int], rewards: list[float], prompt_length: int, truncated: bool) -> Episode:
        ending = [] if truncated else self.policy.end_tokens[:1]
        ids, rewards = input_ids + ending, rewards + [0.0] * len(ending)
        # GPT-2 samples with a start token only when the prompt is empty. Add it to half the texts, to train both.
        if not prompt_length and (sum(ids) % 2 or len(ids) < 3):
            ids, rewards = [self.policy.codec.start, *ids], [0.0, *rewards]
        first = max(1, prompt_length)
        return Episode(ids[:first], ids[first:], rewards[first:])
