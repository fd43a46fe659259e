"""Learning from another engine's samples, against the exact answers of the tabular model."""

from dataclasses import replace

import pytest
import torch

from tests import tabular
from tests.learners import learner_of, rolled_out
from tests.tabular import BETA, LOG_BASE, LOG_TARGET, PROMPT, SEQUENCES, TRAINING, exact, log_probs, total_variation
from trimtab.config.registry import SAMPLERS
from trimtab.methods.grpo import GRPOSettings
from trimtab.methods.ppo import PPOSettings
from trimtab.methods.rloo import RLOOSettings
from trimtab.sampling.builtin import BuiltinSampler
from trimtab.sampling.sampler import Samples
from trimtab.tracking.events import Metrics
from trimtab.training.loop import Step, accumulate, train
from trimtab.training.randomness import generator


class Mismatched(BuiltinSampler):
    """Samples a copy of the policy whose logits are all a little off."""

    def load(self, policy):
        copy = policy.frozen_copy()
        copy.lm.head.weight += 0.3 * torch.arange(5 * 31).view(5, 31).cos()
        super().load(copy)


class EverySequence:
    """Returns each of the 125 sequences once, which is an exact sample of the uniform distribution."""

    def load(self, policy):
        pass

    def sample(self, prompts, settings, rng):
        logp = torch.full((125, 3), 1 / 5, dtype=torch.float64).log()
        endings = ["cut off"] * 125
        return Samples(**vars(tabular.everything()), texts=tabular.TEXTS, endings=endings, logp=logp, values=0 * logp)


@pytest.fixture
def sampled_by(monkeypatch):
    def policy_of(sampler):
        monkeypatch.setitem(SAMPLERS, "other", f"{__name__}:{sampler.__name__}")
        policy = tabular.new_policy()
        policy.generation = replace(policy.generation, engine="other")
        return policy

    return policy_of


def test_a_sample_has_the_policys_own_log_probability_and_a_capped_weight(sampled_by):
    samples = rolled_out(sampled_by(EverySequence), [PROMPT] * 125, generator(0))
    ratios = 125 * LOG_BASE.exp()
    assert ratios.min() < 1 < 3 < ratios.max()
    torch.testing.assert_close(samples.logp.sum(1), LOG_BASE)
    torch.testing.assert_close(samples.importance, ratios.clamp(max=3))
    torch.testing.assert_close(samples.token_importance, (5 * samples.logp.exp()).clamp(max=3))


def test_the_built_in_samplers_samples_are_not_weighted():
    samples = rolled_out(tabular.new_policy(), [PROMPT] * 8, generator(0))
    assert samples.importance.tolist() == [1] * 8 and not samples.gaps.any()


def test_a_weighted_rloo_step_has_the_gradient_of_the_objective(sampled_by):
    policy, settings = (
        sampled_by(EverySequence),
        RLOOSettings(kl_coef=BETA, batch_size=125, samples_per_prompt=125, importance="response"),
    )
    learner = learner_of(policy, [PROMPT], tabular.reward, settings)
    policy.lm.head.weight.data *= -0.4  # away from the base model and the optimum, with no weight at the cap
    step = Step(1, 0, lambda event: None)
    accumulate(learner, next(learner.batches(step)))

    log_pi = log_probs(policy)
    objective = log_pi.exp() @ (exact(tabular.reward) - BETA * (log_pi - LOG_BASE))
    [wanted] = torch.autograd.grad(-objective, policy.lm.head.weight)
    # The group is drawn without replacement, so leaving one out scales each advantage by 125 / 124.
    torch.testing.assert_close(policy.lm.head.weight.grad, wanted * 125 / 124, atol=1e-9, rtol=0)

    by_token = policy.lm.head.weight.T.log_softmax(1)[
        policy.lm.rows(torch.nn.functional.pad(SEQUENCES, (1, 0))), SEQUENCES
    ]
    assert step.logged["sampler_gap"] == pytest.approx([(5 * by_token.exp()).log().abs().mean().item()])


@pytest.mark.parametrize("kind", [PPOSettings, GRPOSettings])
@pytest.mark.parametrize("importance", ["token", "response"])
def test_the_weight_multiplies_the_loss(sampled_by, kind, importance):
    settings = kind(batch_size=125, samples_per_prompt=5, importance=importance)
    learner = learner_of(sampled_by(EverySequence), [PROMPT], tabular.reward, settings)
    learner.policy.lm.head.weight.data *= 0.5
    batch = next(learner.batches(Step(1, 0, lambda event: None)))
    ratios = 5 * batch.logp.exp()
    weights = (ratios if importance == "token" else ratios.prod(1, keepdim=True)).clamp(max=3)
    assert weights.std() > 0.1
    unweighted = learner.loss(replace(batch, gaps=0 * batch.gaps))["loss"]
    torch.testing.assert_close(learner.loss(batch)["loss"], weights * unweighted)


@pytest.mark.slow
def test_rloo_reaches_the_optimum_with_a_mismatched_sampler(sampled_by):
    policy, events = sampled_by(Mismatched), []
    settings = RLOOSettings(kl_coef=BETA, importance="response", **TRAINING)
    train(learner_of(policy, [PROMPT], tabular.reward, settings), 0, events.append)
    assert total_variation(log_probs(policy).detach(), LOG_TARGET) <= 0.02
    assert all(event.values["sampler_gap"] > 0.05 for event in events if isinstance(event, Metrics))
