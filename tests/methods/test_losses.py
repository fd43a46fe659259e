"""Every loss and its gradient, on numbers that can be checked by hand."""

from dataclasses import replace
from math import log

import pytest
import torch

from tests import tabular
from tests.learners import ilql_on, learner_of
from tests.methods.test_ilql import NodeTable
from trimtab.config.core import Generation, RewardSettings
from trimtab.methods.grpo import GRPOSettings
from trimtab.methods.grpo.learner import group_advantages, k3
from trimtab.methods.ilql import ILQLSettings
from trimtab.methods.ilql.learner import Episode, expectile_loss
from trimtab.methods.ilql.steering import SteeredPolicy
from trimtab.methods.online.learner import clipped_loss
from trimtab.methods.ppo import PPOSettings
from trimtab.methods.ppo.learner import gae, token_rewards, value_loss, whiten
from trimtab.methods.reward_modelling import Comparison, Comparisons, RewardModelling, comparison_loss, hits
from trimtab.methods.rloo import RLOOSettings
from trimtab.models.policy import PolicyOutput
from trimtab.training.loop import Step
from trimtab.training.randomness import generator

MASK = torch.tensor([[True, True], [True, False], [True, False]])  # three responses, with four tokens in all


def per_token(*values):
    return torch.zeros(MASK.shape, dtype=torch.float64).masked_scatter(MASK, torch.tensor(values, dtype=torch.float64))


def online(settings, ratios, **columns):
    """Return a learner, its rollouts, and what its policy now outputs: those probability ratios, and values of 1."""
    learner = learner_of(tabular.new_policy(), [tabular.PROMPT], None, settings)
    rollouts = learner.source.roll_out(learner.policy, [tabular.PROMPT] * 3, generator(0))
    rollouts = replace(rollouts, mask=MASK, sampled=MASK, gaps=0.0 * MASK, logp=per_token(-1, -1, -1, -1), **columns)
    logp = rollouts.logp + per_token(*map(log, ratios))
    output = PolicyOutput(logp.requires_grad_(), per_token(1, 1, 1, 1).requires_grad_())
    learner.policy.forward = lambda batch: output
    return learner, rollouts, output


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.1, 2, -2.2, -2.2),  # inside the range
        (1.5, 2, -2.4, 0),  # a good action gains nothing past 1.2
        (0.5, 2, -1.0, -1.0),  # but it is always pulled back up
        (0.5, -2, 1.6, 0),  # a bad action gains nothing below 0.8
        (1.5, -2, 3.0, 3.0),  # but it is always pushed back down
    ],
)
def test_the_clipped_loss(ratio, advantage, loss, gradient):
    log_ratio = torch.tensor(log(ratio), requires_grad=True)
    found = clipped_loss(log_ratio, torch.tensor(advantage), 0.2, 0.2)
    found.backward()
    assert (found.item(), log_ratio.grad.item()) == pytest.approx((loss, gradient))


def test_the_clipped_loss_survives_a_ratio_that_would_overflow():
    log_ratio = torch.tensor([500.0, 500.0], requires_grad=True)
    found = clipped_loss(log_ratio, torch.tensor([1.0, -1.0]), 0.2, 0.2)
    found.sum().backward()
    assert found.isfinite().all() and log_ratio.grad.isfinite().all()


def test_ppo():
    settings = PPOSettings(kl_coef=0.5, gae_lambda=0.5, value_coef=0.5, clip=0.2, value_clip=0.4, group_baseline=False)
    columns = {"reference_logp": per_token(-3, -1, -1, -1), "values": per_token(0, 2, 1, 1)}
    learner, rollouts, output = online(settings, [1.5, 1, 0.5, 1], rewards=torch.tensor([4, 3, 0]), **columns)
    batch = learner.experience(rollouts)
    # The first response's token rewards are -1 and 4, so its TD errors are 1 and 2.
    assert batch.advantages[MASK].tolist() == pytest.approx([2, 2, 2, -1])
    assert batch.returns[MASK].tolist() == pytest.approx([2, 4, 3, 0])
    assert learner.prepared(batch).advantages[MASK].tolist() == pytest.approx([3**-0.5] * 3 + [-(3**0.5)])

    terms = learner.means(batch)
    terms["loss"].backward()
    actor = (-2.4 - 2 - 1 + 1) / 4
    critic = (1.6**2 + 3**2 + 2**2 + 1**2) / 2 / 4  # the first value is clipped to 0.4
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(
        {"loss": actor + 0.5 * critic, "value_loss": critic, "clipped": 2 / 4}
    )
    assert (4 * output.logp.grad[MASK]).tolist() == pytest.approx([0, -2, -1, 1])
    assert (4 * output.values.grad[MASK]).tolist() == pytest.approx([0, -1.5, -1, 0.5])


@pytest.mark.parametrize("worth_of_prompt", [0, 100])
def test_ppo_with_a_group_baseline(worth_of_prompt):
    settings = PPOSettings(kl_coef=0.5, gae_lambda=1, group_baseline=True, samples_per_prompt=3, batch_size=3)
    columns = {"reference_logp": per_token(-3, -1, -1, -1), "values": per_token(0, 2, 1, 1)}
    learner, rollouts, _ = online(settings, [1] * 4, rewards=torch.tensor([4, 2, 0]) + worth_of_prompt, **columns)
    batch = learner.experience(rollouts)
    # The first token pays 1 for its KL, so the returns are 3, 2 and 0, and the others' means 1, 1.5 and 2.5.
    assert batch.returns[MASK].tolist() == pytest.approx([2, 3, 0.5, -2.5])
    assert batch.advantages[MASK].tolist() == pytest.approx([2, 1, -0.5, -3.5])


@pytest.mark.parametrize(
    ("samples", "message"), [(1, "group_baseline compares responses"), (3, "multiple of samples_per_prompt")]
)
def test_a_group_baseline_needs_whole_groups(samples, message):
    with pytest.raises(ValueError, match=message):
        PPOSettings(group_baseline=True, samples_per_prompt=samples, batch_size=8)


def test_rloo():
    settings = RLOOSettings(kl_coef=0.5, samples_per_prompt=3, batch_size=3)
    columns = {"reference_logp": per_token(-2, -2, -1, -1), "rewards": torch.tensor([7, 2, 0])}
    learner, rollouts, output = online(settings, [1.1, 1.1, 1, 1], **columns)
    batch = learner.experience(rollouts)
    assert batch.advantages.tolist() == pytest.approx([6 - 1, 2 - 3, 0 - 4])  # the returns are 6, 2 and 0

    loss = learner.means(batch)["loss"]
    loss.backward()
    assert loss.item() == pytest.approx((-1.2 * 5 + 1 + 4) / 3), "the first response's ratio of 1.21 is clipped"
    assert (3 * output.logp.grad[MASK]).tolist() == pytest.approx([0, 0, 1, 4])


def test_grpo():
    settings = GRPOSettings(kl_coef=0.5, samples_per_prompt=3, batch_size=3)
    columns = {"reference_logp": per_token(-1 + log(1.5), -1, -1 + log(2), -1), "rewards": torch.tensor([5.0, 3, 1])}
    learner, rollouts, output = online(settings, [1.5, 1, 1, 1], **columns)
    batch = learner.experience(rollouts)
    assert batch.advantages.tolist() == pytest.approx([1, 0, -1], abs=1e-4)

    loss = learner.means(batch)["loss"]
    loss.backward()
    # Only the third token differs from the base model. Its k3 is 2 - log 2 - 1, with a gradient of 1 - 2.
    assert loss.item() == pytest.approx((-1.2 - 1 + 0 + 1 + 0.5 * (1 - log(2))) / 4, abs=1e-4)
    assert (4 * output.logp.grad[MASK]).tolist() == pytest.approx([0, -1, -0.5, 1], abs=1e-4)


def test_ilql():
    policy = SteeredPolicy(NodeTable(3, 2), tabular.Digits(), Generation(max_new_tokens=24), "fp32")
    policy.lm.head.weight.data.zero_()  # both tokens have probability 1/2
    settings = ILQLSettings(batch_size=1, gamma=0.5, tau=0.7, cql_coef=0.1, lm_coef=0.3, awac_beta=log(2))
    learner = ilql_on(policy, [Episode([0], [0, 1], [0.5, 3.0])], settings)
    heads = learner.heads
    # A new head outputs its bias, whatever the state.
    for name, bias in {"v": [1], "q1": [5, 5], "q2": [0, log(3)], "target1": [4, 0], "target2": [3, 2]}.items():
        getattr(heads, name).outer.bias.data = torch.tensor(bias, dtype=torch.float64)

    terms = learner.means(next(learner.batches(Step(1, 0, lambda event: None))))
    # Q's targets are 0.5 + 0.5 * 1 and 3. The smaller target head gives 3 and 0, so the advantages are 2 and -1.
    q = ((5 - 1) ** 2 + (0 - 1) ** 2 + (5 - 3) ** 2 + (log(3) - 3) ** 2) / 2
    value = (0.7 * 2**2 + 0.3 * 1**2) / 2
    cql = (log(2) + log(4) + log(2) + log(4 / 3)) / 2
    lm = (2**2 + 2**-1) * log(2) / 2
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(
        {"loss": q + value + 0.1 * cql + 0.3 * lm, "q_loss": q, "value_loss": value, "cql_loss": cql, "lm_loss": lm}
    )
    terms["loss"].backward()
    assert heads.v.outer.bias.grad.item() == pytest.approx(-0.7 * 2 + 0.3 * 1), "only the expectile loss trains V"
    assert heads.q2.outer.bias.grad.tolist() == pytest.approx([-1 - 0.1 / 4, log(3) - 3 + 0.1 / 4])

    heads.update_targets(0.25)
    assert heads.target1.outer.bias.tolist() == pytest.approx([4.25, 1.25])


def test_the_reward_model():
    scores = torch.tensor([0, log(3), 0, 0, log(2)], requires_grad=True)
    rows = [Comparison([], [[1], [2]], [1]), Comparison([], [[1], [2], [3]], [0, 2])]
    loss = RewardModelling(lambda branches: scores, rows, RewardSettings(epochs=1, batch_size=16)).means(
        Comparisons(rows)
    )["loss"]
    loss.backward()
    # The softmaxes are (1/4, 3/4) and (1/4, 1/4, 1/2). Two best responses share the label.
    assert loss.item() == pytest.approx((log(4 / 3) + (log(4) + log(2)) / 2) / 2)
    assert (2 * scores.grad).tolist() == pytest.approx([1 / 4, -1 / 4, -1 / 4, 1 / 4, 0], abs=1e-6)


def test_gae_by_hand():
    mask = torch.tensor([[True, True, False]])
    rewards = token_rewards(torch.tensor([2.0]), torch.tensor([[1.0, 3.0, 0.0]]), mask, 0.1)
    assert rewards[0].tolist() == pytest.approx([-0.1, 1.7, 0])
    advantages = gae(rewards, torch.tensor([[0.5, 1.0, 0.0]]), gamma=0.9, lam=0.5)
    assert advantages[0].tolist() == pytest.approx([0.3 + 0.45 * 0.7, 0.7, 0])


def test_the_value_loss_takes_the_worse_of_clipped_and_not():
    assert value_loss(torch.tensor([1.0, -1.0]), torch.zeros(2), torch.ones(2), 0.2).tolist() == pytest.approx(
        [0.32, 2]
    )


def test_whitening_ignores_padding_and_survives_one_value():
    assert whiten(torch.tensor([1.0, 3.0, 99.0]), torch.tensor([True, True, False])).tolist() == pytest.approx(
        [-1, 1, 0]
    )
    assert whiten(torch.tensor([4.0]), torch.tensor([True])) == 0
    assert (group_advantages(torch.ones(2, 4)) == 0).all()


def test_k3_is_finite_at_a_hundred_nats():
    logp = torch.tensor([-101.0, -1.5], requires_grad=True)
    values = k3(logp, torch.tensor([-1.0, -1.0]))
    values.sum().backward()
    assert values[1].item() == pytest.approx(0.1487, abs=1e-4)
    assert values.isfinite().all() and logp.grad.isfinite().all() and logp.grad[0] < 0


def test_comparisons_of_different_sizes_share_a_batch():
    batch = Comparisons([Comparison([], [[1], [2]], [1]), Comparison([], [[1], [2], [3]], [0, 2])])
    scores, best = batch.table(torch.tensor([1.0, 3.0, 0.0, 0.0, 0.0]))
    assert comparison_loss(scores, best).tolist() == pytest.approx([0.1269, 1.0986], abs=1e-4)
    assert hits(scores, best).tolist() == pytest.approx([1, 2 / 3])


def test_the_expectile_loss_weighs_the_two_sides():
    assert expectile_loss(torch.tensor([2.0, -2.0]), 0.7).tolist() == pytest.approx([2.8, 1.2])
