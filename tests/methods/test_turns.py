"""Trajectories with a token that the policy did not choose: the environment writes y2 = (y1 + 1) mod 5."""

from dataclasses import dataclass

import pytest
import torch

from tests import tabular
from tests.learners import learner_of
from tests.tabular import BETA, PROMPT, SEQUENCES, TRAINING, exact, total_variation
from trimtab.methods.grpo import GRPOSettings
from trimtab.methods.ppo import PPOSettings
from trimtab.methods.rloo import RLOOSettings
from trimtab.models.policy import Trajectories
from trimtab.rollouts.source import Rollouts, RolloutSource
from trimtab.sampling.sampler import Samples
from trimtab.training.loop import Step, accumulate, train
from trimtab.training.randomness import generator

POSSIBLE = SEQUENCES[:, 1] == (SEQUENCES[:, 0] + 1) % 5
Y1, Y2, Y3 = SEQUENCES[POSSIBLE].T
REWARDS = exact(tabular.reward)[POSSIBLE]
RIGHT, PLANTED_FAULT = (True, False, True), (True, True, True)


def token_logp(policy):
    """Of y1 and y3 in each of the 25 trajectories, by the table itself."""
    table = policy.lm.head.weight.T.log_softmax(1)
    return torch.stack([table[0, Y1], table[6 + 5 * Y1 + Y2, Y3]], 1)


BASE = token_logp(tabular.new_policy()).detach()
LOG_SCORE = BASE.sum(1) + REWARDS / BETA


@dataclass(frozen=True)
class TwoTurns(RolloutSource):
    sampled: tuple = RIGHT

    def sample(self, policy, prompts, rng):
        count = len(prompts)
        drawn = torch.multinomial(token_logp(policy).detach().sum(1).exp(), count, replacement=True, generator=rng)
        tokens, sampled = SEQUENCES[POSSIBLE][drawn], torch.tensor([self.sampled] * count)
        trajectories = Trajectories(list(prompts), tokens, torch.ones_like(sampled), sampled=sampled)
        texts, read = ["".join(map(str, row)) for row in tokens.tolist()], policy.read(trajectories)._asdict()
        return Rollouts.unscored(Samples(**vars(trajectories), **read, texts=texts, endings=["finished"] * count))


def learner_with_turns(settings, sampled):
    learner = learner_of(tabular.new_policy(), [PROMPT], tabular.reward, settings)
    learner.source = TwoTurns(**vars(learner.source), sampled=sampled)
    return learner


def test_the_exact_answer():
    assert LOG_SCORE.logsumexp(0).item() == pytest.approx(1.7612, abs=1e-4)
    assert (LOG_SCORE.softmax(0) @ REWARDS).item() == pytest.approx(1.4933, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [PPOSettings, RLOOSettings])
@pytest.mark.parametrize("sampled", [RIGHT, PLANTED_FAULT])
def test_the_optimum_is_reached_only_if_the_environments_token_is_left_out(kind, sampled):
    learner = learner_with_turns(kind(kl_coef=BETA, **TRAINING), sampled)
    train(learner, 0, lambda event: None)
    distance = total_variation(token_logp(learner.policy).detach().sum(1), LOG_SCORE.log_softmax(0))
    assert (distance <= 0.02) == (sampled == RIGHT), distance


@pytest.mark.parametrize("sampled", [RIGHT, PLANTED_FAULT])
def test_grpo_has_the_gradient_of_its_loss_over_the_sampled_tokens(sampled):
    """Its optimum is another, since its KL is in the loss. So the gradient is checked."""
    learner = learner_with_turns(GRPOSettings(kl_coef=BETA, batch_size=64), sampled)
    weight = learner.policy.lm.head.weight
    weight.data *= -0.4
    batch = next(learner.batches(Step(1, 0, lambda event: None)))
    accumulate(learner, batch)

    rows = 5 * batch.tokens[:, 0] + batch.tokens[:, 2]
    groups = REWARDS[rows].view(-1, 4)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    logp = token_logp(learner.policy)[rows]
    gap = BASE[rows] - logp
    [wanted] = torch.autograd.grad((-advantages * logp + BETA * (gap.exp() - gap - 1)).mean(), weight)
    assert torch.allclose(weight.grad, wanted, atol=1e-6) == (sampled == RIGHT)


def test_ppo_pays_the_reward_once_and_steps_over_the_environments_token():
    settings = PPOSettings(kl_coef=0, gamma=0.5, group_baseline=False)
    learner = learner_with_turns(settings, RIGHT)
    rollouts = learner.source.roll_out(learner.policy, [PROMPT] * 16, generator(0))
    assert rollouts.rewards.any()
    wanted = rollouts.rewards[:, None] * torch.tensor([0.5, 0, 1])
    torch.testing.assert_close(learner.experience(rollouts).returns, wanted)
