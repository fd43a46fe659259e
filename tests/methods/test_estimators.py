"""With sample means replaced by sums over all 125 sequences, every estimator must be exact."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests import tabular
from tests.learners import learner_of
from tests.tabular import BETA, LOG_BASE, LOG_TARGET, PROMPT, exact, log_probs
from trimtab.data.content import Prompt
from trimtab.errors import InputError
from trimtab.methods.dpg import DPGSettings, estimators
from trimtab.methods.dpg.learner import weighted_pseudo_rewards
from trimtab.methods.online.learner import leave_one_out
from trimtab.methods.target import fit_moments
from trimtab.scorers.base import from_function
from trimtab.scorers.scoring import Constraint, Feature
from trimtab.tracking.events import Metrics
from trimtab.training.loop import Step, accumulate, train
from trimtab.training.randomness import generator

LOG_Q = torch.randn(125, generator=generator("q"), dtype=torch.float64).log_softmax(0)
ZERO = Feature("zero", from_function(tabular.has_zero))


def direct(name, log_u, log_v):
    u, v = log_u.exp(), log_v.exp()
    if name == "js":
        return (direct("kl", log_u, ((u + v) / 2).log()) + direct("kl", log_v, ((u + v) / 2).log())) / 2
    return (u - v).abs().sum() / 2 if name == "tv" else torch.xlogy(u, u / v).sum()


@pytest.mark.parametrize(("name", "value"), [("kl", 1.1270), ("tv", 0.5517), ("js", 0.2209)])
def test_divergences(name, value):
    estimate = LOG_Q.exp() @ estimators.DIVERGENCES[name](LOG_TARGET, LOG_BASE, LOG_Q)
    assert estimate == pytest.approx(direct(name, LOG_TARGET, LOG_BASE).item(), abs=1e-12)
    assert estimate == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize("name", ["kl", "tv", "js"])
def test_divergences_from_a_target_with_holes(name):
    log_p = (LOG_BASE + exact(tabular.has_zero).log()).log_softmax(0)
    estimate = LOG_Q.exp() @ estimators.DIVERGENCES[name](log_p, LOG_BASE, LOG_Q)
    assert estimate == pytest.approx(direct(name, log_p, LOG_BASE).item(), abs=1e-12)


def test_a_nan_is_not_hidden():
    assert estimators.kl(torch.tensor([-1.0]), torch.tensor([math.nan]), torch.tensor([-1.0])).isnan()


def test_moments():
    estimate = LOG_Q.exp() @ estimators.moment(exact(tabular.reward), LOG_TARGET, LOG_Q)
    assert estimate == pytest.approx((LOG_TARGET.exp() @ exact(tabular.reward)).item(), abs=1e-12)
    assert estimate == pytest.approx(1.5356, abs=1e-4)


@pytest.mark.parametrize("shift", [0, -5000, 5000])
def test_z_is_exact_at_any_scale(shift):
    log_score, z = LOG_BASE + exact(tabular.reward) / BETA + shift, estimators.RunningZ(2)
    for part in (log_score + math.log(125)).split(50):  # each sequence once is a uniform proposal
        z.add(torch.ones(len(part), dtype=torch.long), part)
    assert z.log_z[1] == pytest.approx(log_score.logsumexp(0).item(), abs=1e-11)
    assert z.log_z[1] - shift == pytest.approx(1.9442, abs=1e-4)


def test_effective_sample_size():
    assert estimators.effective_sample_size(torch.tensor([3.0, 3.0, -math.inf])) == pytest.approx(2)
    assert estimators.effective_sample_size(torch.tensor([-math.inf])) == 0


def test_what_dpg_logs_matches_the_exact_values():
    events, settings = [], DPGSettings(steps=1, batch_size=20_000, beta=BETA, track_base=True)
    train(learner_of(tabular.new_policy(), [PROMPT], tabular.reward, settings, features=[ZERO]), 0, events.append)
    [logged] = [event.values for event in events if isinstance(event, Metrics)]
    assert math.log(logged["z"]) == pytest.approx(1.9442, abs=5 * 0.017)
    for name, value, error in [("kl", 1.1270, 0.012), ("tv", 0.5517, 0.003), ("js", 0.2209, 0.002)]:
        assert logged[f"target_{name}"] == logged[f"proposal/target_{name}"] == pytest.approx(value, abs=5 * error)
        assert logged[f"base_{name}"] == pytest.approx(0, abs=1e-9)
    assert logged["zero"] == pytest.approx(0.5838, abs=0.02)


def test_each_prompt_has_its_own_z():
    def reward(prompts, responses):
        return [r + len(p) for p, r in zip(prompts, tabular.reward(prompts, responses), strict=True)]

    settings = DPGSettings(steps=1, beta=BETA, calibration_samples=20_000)
    method = learner_of(tabular.new_policy(), [PROMPT, Prompt("x", [0])], reward, settings)
    train(method, 0, lambda event: None)
    wanted = [1.9442 + len(prompt.content) / BETA for prompt in method.prompts]
    assert method.z.log_z.tolist() == pytest.approx(wanted, abs=0.12)


def moved_policy():
    policy = tabular.new_policy()
    policy.lm.head.weight.data += 0.5 * torch.randn(5, 31, generator=generator("move"))
    return policy


@pytest.mark.parametrize("baseline", [0.0, 3.7])
@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "tv", "js"])
def test_the_dpg_gradient_is_that_of_its_divergence(divergence, baseline):
    policy = moved_policy()
    pair = (log_probs(policy), LOG_TARGET) if divergence == "reverse_kl" else (LOG_TARGET, log_probs(policy))
    [wanted] = torch.autograd.grad(direct(divergence.rpartition("_")[2], *pair), policy.lm.head.weight)

    log_pi = policy(tabular.everything()).logp.sum(1)
    weights = weighted_pseudo_rewards(divergence, LOG_TARGET, log_pi, LOG_Q) - (log_pi - LOG_Q).exp() * baseline
    [found] = torch.autograd.grad(-LOG_Q.exp() @ (weights.detach() * log_pi), policy.lm.head.weight)
    torch.testing.assert_close(found, wanted, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("divergence", "baseline", "pointwise"),
    [("forward_kl", 0, True), ("forward_kl", 3.7, False), ("reverse_kl", 3.7, False), ("tv", 1, True), ("js", 1, True)],
)
def test_a_whole_dpg_step_has_that_gradient(divergence, baseline, pointwise):
    """The batch is every sequence once, which is an exact sample of a uniform proposal."""
    policy, settings = moved_policy(), DPGSettings(divergence=divergence, offline=True, beta=BETA, batch_size=125)
    learner = learner_of(policy, [PROMPT], tabular.reward, settings, [Constraint(ZERO, 1.0)])
    learner.baseline.fill_(baseline)
    learner.target.pointwise.fill_(pointwise)
    rollouts = replace(
        learner.source.roll_out(policy, [PROMPT] * 125, generator(0)),
        tokens=tabular.SEQUENCES,
        texts=tabular.TEXTS,
        logp=torch.full((125, 3), -math.log(5), dtype=torch.float64),
        reference_logp=tabular.new_policy().read(tabular.everything()).logp,
        rewards=exact(tabular.reward),
    )
    learner.source = SimpleNamespace(roll_out=lambda *_: rollouts, reward=None, budget=1000)
    accumulate(learner, next(learner.batches(Step(2, 0, lambda event: None))))

    log_p = (LOG_TARGET + exact(tabular.has_zero).log()).log_softmax(0) if pointwise else LOG_TARGET
    log_p = log_p.clamp(min=-500)  # autograd cannot pass through log 0
    pair = (log_probs(policy), log_p) if divergence == "reverse_kl" else (log_p, log_probs(policy))
    [wanted] = torch.autograd.grad(direct(divergence.rpartition("_")[2], *pair), policy.lm.head.weight)
    torch.testing.assert_close(policy.lm.head.weight.grad, wanted, atol=1e-9, rtol=0)


def test_the_rloo_gradient_is_that_of_the_objective():
    policy = moved_policy()
    log_pi = log_probs(policy)
    returns = exact(tabular.reward) - BETA * (log_pi - LOG_BASE)
    [wanted] = torch.autograd.grad(log_pi.exp() @ returns, policy.lm.head.weight, retain_graph=True)

    groups = torch.cartesian_prod(torch.arange(125), torch.arange(125))
    surrogate = (leave_one_out(returns.detach()[groups]) * log_pi[groups]).mean(1)
    [found] = torch.autograd.grad(log_pi.detach()[groups].sum(1).exp() @ surrogate, policy.lm.head.weight)
    torch.testing.assert_close(found, wanted, atol=1e-12, rtol=0)


@pytest.mark.parametrize("scale", [1, 1000])
def test_the_moment_fit_finds_the_exact_coefficient(scale):
    features = scale * exact(tabular.has_zero)[None, :, None]
    [found] = fit_moments(features, LOG_BASE[None], torch.tensor([0.8 * scale], dtype=torch.float64))
    assert found * scale == pytest.approx(1.048, abs=1e-3)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ([Constraint(Feature("nine", from_function(lambda _, ys: [0.0] * len(ys))), 1.0)], "samples meets nine"),
        ([Constraint(ZERO, 1.5)], "moment 1.5 of zero cannot be reached"),
        ([Constraint(ZERO, 0.9), Constraint(replace(ZERO, name="again"), 0.1)], "cannot be reached together"),
    ],
)
def test_an_impossible_target_stops_the_run(constraints, message):
    with pytest.raises(InputError, match=message):
        train(learner_of(tabular.new_policy(), [PROMPT], None, DPGSettings(), constraints), 0, lambda event: None)
