"""Each method, on the common loop, against the exact optimum of the tabular model."""

import itertools

import pytest
import torch

from tests import tabular
from tests.learners import learner_of
from tests.tabular import BETA, LOG_BASE, LOG_TARGET, PROMPT, TRAINING, exact, log_probs, total_variation
from trimtab.data.content import Prompt
from trimtab.methods.dpg import DPGSettings
from trimtab.methods.grpo import GRPOSettings
from trimtab.methods.ppo import PPOSettings
from trimtab.methods.reward_modelling import comparison_loss
from trimtab.methods.rloo import RLOOSettings
from trimtab.scorers.base import from_function
from trimtab.scorers.scoring import Constraint, Feature
from trimtab.tracking.events import Metrics, ProposalUpdated
from trimtab.training.loop import train

pytestmark = pytest.mark.slow
ZERO = Feature("zero", from_function(tabular.has_zero))


def tuned(settings, reward=tabular.reward, constraints=(), end=None, emit=lambda event: None):
    policy = tabular.new_policy(end)
    train(learner_of(policy, [PROMPT], reward, settings, constraints), 0, emit)
    return log_probs(policy).detach()


@pytest.mark.parametrize(
    "settings",
    [
        PPOSettings(kl_coef=BETA, epochs=4, **TRAINING),
        PPOSettings(kl_coef=BETA, group_baseline=False, gae_lambda=0.95, **TRAINING),
        RLOOSettings(kl_coef=BETA, **TRAINING),
    ],
    ids=["ppo", "ppo with the value head alone", "rloo"],
)
def test_the_kl_penalised_optimum_is_reached(settings):
    assert total_variation(LOG_BASE, LOG_TARGET) == pytest.approx(0.5517, abs=1e-4)
    assert total_variation(tuned(settings), LOG_TARGET) <= 0.02


@pytest.mark.parametrize("group_baseline", [False, True])
def test_ppo_reaches_the_optimum_when_responses_end_early(group_baseline):
    def zeros(prompts, responses):
        return [0.5 * y.partition("4")[0].count("0") for y in responses]

    def by_response(log_p):
        names = ["".join(text.partition("4")[:2]) for text in tabular.TEXTS]
        index = torch.tensor([names.index(name) for name in names])
        return torch.zeros_like(log_p).index_add(0, index, log_p.exp()).log()

    target = (LOG_BASE + exact(zeros) / BETA).log_softmax(0)
    result = tuned(PPOSettings(kl_coef=BETA, group_baseline=group_baseline, **TRAINING), zeros, end=4)
    assert total_variation(by_response(result), by_response(target)) <= 0.02


def grpo_fixed_point(group_size):
    """Follow GRPO's exact expected gradient until it vanishes. This samples nothing, and uses none of GRPO's code."""
    levels, level_of = exact(tabular.reward).unique(return_inverse=True)
    groups = torch.cartesian_prod(*[torch.arange(len(levels))] * group_size)  # every combination of rewards
    rewards = levels[groups]
    first_advantage = (rewards[:, 0] - rewards.mean(1)) / (rewards.std(1) + 1e-4)

    policy = tabular.new_policy()
    table = policy.lm.head.weight
    log_base = table.detach().T.log_softmax(1)
    prefixes = policy.lm.rows(torch.nn.functional.pad(tabular.SEQUENCES[:, :2], (1, 0)))
    optimizer = torch.optim.Adam([table], lr=0.05)
    for _ in range(500):
        log_pi = log_probs(policy)
        pi = log_pi.detach().exp()
        chance_of_the_others = torch.zeros_like(levels).index_add(0, level_of, pi)[groups[:, 1:]].prod(1)
        advantages = torch.zeros_like(levels).index_add(0, groups[:, 0], chance_of_the_others * first_advantage)
        # The expected gradient of k3 at a prefix is the gradient of KL(base || policy) there.
        kl = (log_base.exp() * (log_base - table.T.log_softmax(1))).sum(1)
        optimizer.zero_grad()
        (pi @ (BETA * kl[prefixes].sum(1) - advantages[level_of] * log_pi)).backward()
        optimizer.step()
    assert table.grad.abs().max() < 1e-5
    return log_probs(policy).detach()


def test_grpo_reaches_its_own_fixed_point():
    fixed_point = grpo_fixed_point(group_size=4)
    assert total_variation(fixed_point, LOG_TARGET) > 0.15, "it is not PPO's optimum"
    result = tuned(GRPOSettings(kl_coef=BETA, samples_per_prompt=4, **TRAINING | {"batch_size": 1024}))
    assert total_variation(result, fixed_point) <= 0.02


@pytest.mark.parametrize("offline", [False, True], ids=["online", "offline"])
@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "tv", "js"])
def test_dpg_reaches_the_tilted_target(divergence, offline):
    events = []
    result = tuned(DPGSettings(divergence=divergence, offline=offline, beta=BETA, **TRAINING), emit=events.append)
    assert total_variation(result, LOG_TARGET) <= 0.02
    assert any(isinstance(event, ProposalUpdated) for event in events) == offline
    first, *_, last = (event.values for event in events if isinstance(event, Metrics))
    assert last["z"] == pytest.approx(torch.e**1.9442, rel=0.02)
    assert last["target_tv"] < 0.05 < 0.4 < first["target_tv"]


def test_dpg_reaches_a_pointwise_target():
    target = (LOG_BASE + exact(tabular.has_zero).log()).log_softmax(0)
    assert total_variation(tuned(DPGSettings(**TRAINING), None, [Constraint(ZERO, 1.0)]), target) <= 0.02


@pytest.mark.parametrize(
    "settings",
    [{"calibration_samples": 20_000, "dual_rate": 0, "divergence": "js"}, {"calibration_samples": 64}],
    ids=["fitted", "dual ascent from a poor fit"],
)
def test_dpg_reaches_a_moment_target(settings):
    result = tuned(DPGSettings(**settings, **TRAINING), None, [Constraint(ZERO, 0.8)])
    assert total_variation(result, (LOG_BASE + 1.048 * exact(tabular.has_zero)).log_softmax(0)) <= 0.02
    assert result.exp() @ exact(tabular.has_zero) == pytest.approx(0.8, abs=0.02)


def test_dual_ascent_meets_a_moment_where_the_model_cannot_match_the_target():
    def moment(**settings):
        held_back = TRAINING | {"steps": 150, "optimizer": "adamw", "weight_decay": 1.0}
        result = tuned(DPGSettings(**held_back, **settings), None, [Constraint(ZERO, 0.9)])
        return result.exp() @ exact(tabular.has_zero)

    assert moment(dual_rate=0) < 0.85
    assert moment() == pytest.approx(0.9, abs=0.02)


def test_conditional_dpg_reaches_a_pointwise_target_when_no_prompt_comes_twice():
    policy, prompts = tabular.new_policy(), [Prompt(str(number), [0]) for number in range(400 * 16)]
    learner = learner_of(policy, prompts, None, DPGSettings(**TRAINING), [Constraint(ZERO, 1.0)])
    train(learner, 0, lambda event: None)
    assert (learner.z.counts > 0).all()
    target = (LOG_BASE + exact(tabular.has_zero).log()).log_softmax(0)
    assert total_variation(log_probs(policy).detach(), target) <= 0.02


def test_the_comparison_loss_recovers_the_reward_up_to_a_constant():
    truth, pairs = exact(tabular.reward), torch.tensor(list(itertools.permutations(range(125), 2)))
    chance = (truth[pairs[:, 0]] - truth[pairs[:, 1]]).sigmoid()
    first_wins = torch.tensor([True, False]).expand(len(pairs), 2)
    scores = torch.zeros_like(truth, requires_grad=True)
    solver = torch.optim.LBFGS([scores], max_iter=200, tolerance_change=0, line_search_fn="strong_wolfe")

    def loss():
        solver.zero_grad()
        value = chance @ comparison_loss(scores[pairs], first_wins)
        value.backward()
        return value

    solver.step(loss)
    assert (scores - truth).std() < 1e-5
