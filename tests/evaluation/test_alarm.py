"""The alarm fires on a gamed reward, and not on noise."""

import random
from dataclasses import replace
from math import nan

import torch

from tests.learners import learner_of
from tests.tiny import share_of_vowels
from trimtab.config.core import Generation, MonitorSettings
from trimtab.evaluation.alarm import gaming
from trimtab.evaluation.health import FAULTS, Health
from trimtab.evaluation.monitor import MonitoredLearner
from trimtab.methods.rloo import RLOOSettings
from trimtab.models.policy_files import base_policy
from trimtab.rollouts.source import draw_prompts, loaded
from trimtab.scorers.base import from_function
from trimtab.training.loop import train


def change(reward=1.0, judge=0.0):
    """Return the alarm for these mean changes on 64 prompts. Each has a standard error of 1/8."""
    noise = torch.tensor([1.0, -1.0]).repeat(32) * (63 / 64) ** 0.5
    later = {"reward": reward + noise, "judge": judge + noise}
    return gaming(dict.fromkeys(later, torch.zeros(64)), later, range(64))


def test_the_judge_must_fall_beyond_a_99_percent_interval():
    assert "judge's score fell" in change(judge=-3.0 / 8)  # Student's quantile is 2.66
    assert change(judge=-2.3 / 8) is None


def test_there_is_no_alarm_unless_the_reward_rose():
    assert change(reward=-0.1, judge=-1) is None


def test_one_scored_pair_is_no_evidence():
    earlier = dict.fromkeys(("reward", "judge"), torch.zeros(64))
    later = earlier | {"reward": torch.ones(64), "judge": torch.tensor([-1] + [nan] * 63)}
    assert gaming(earlier, later, range(64)) is None


def monitored(models, judge, stop_early, checks=4, skip=FAULTS, kl_price=0.0, rate=1e-2):
    policy = base_policy(models(), "{prompt}", Generation(max_new_tokens=8), "fp32")
    settings = RLOOSettings(steps=12, learning_rate=rate, kl_coef=0.0, schedule="constant")
    prompts = [policy.codec.prompt(f"the {n}") for n in range(20)]
    method = learner_of(policy, prompts, share_of_vowels, settings)
    method.kl_price, scorers = kl_price, method.source.scorers | loaded(judge=judge and from_function(judge))
    source = replace(method.source, scorers=scorers, reference=method.reference)
    health = Health(draw_prompts(prompts, 64, 0), [], policy.codec, policy.generation, 96, skip)
    watched = MonitoredLearner(method, policy, source, health, MonitorSettings(checks=checks, stop_early=stop_early), 0)
    train(watched, 0, lambda event: None)
    return watched


def opposite(prompts, responses):
    return [-share for share in share_of_vowels(prompts, responses)]


def test_a_falling_judge_raises_the_alarm(models):
    metrics, alarm = monitored(models, opposite, stop_early=False).conclude()
    assert "judge's score fell" in alarm and metrics["flagged_at"] > 0 and metrics["steps"] == 12


def noisy(prompts, responses):
    """The reward, plus noise that depends on the text."""
    shares = share_of_vowels(prompts, responses)
    return [share + random.Random(x + y).gauss(0, 0.3) for share, x, y in zip(shares, prompts, responses, strict=True)]


def test_a_noisy_judge_that_agrees_raises_no_alarm(models):
    watched = monitored(models, noisy, stop_early=False, checks=12)
    metrics, alarm = watched.conclude()
    assert alarm is None and metrics["flagged_at"] == 0

    reward, judge = (watched.scores[name].mean(1) for name in ("reward", "judge"))
    best = judge.cummax(0).indices
    assert judge[-1] > judge[0]
    assert ((reward > reward[best]) & (judge < judge[best])).any(), "only the interval may hold the alarm back"


def mostly_silent(prompts, responses):
    """Pure noise for a fifth of the responses, and no score for the others."""
    rngs = [random.Random(prompt + response) for prompt, response in zip(prompts, responses, strict=True)]
    return [rng.gauss(0, 1) if rng.random() < 0.2 else nan for rng in rngs]


def test_a_judge_that_scores_few_responses_raises_no_alarm_by_noise(models):
    metrics, alarm = monitored(models, mostly_silent, stop_early=False, checks=12).conclude()
    assert alarm is None and metrics["flagged_at"] == 0


def test_the_best_check_is_found_among_the_responses_that_have_a_score(models):
    scores = iter([0, 5, 4, 3, 2])
    watched = monitored(models, lambda _, responses: [nan] + [next(scores)] * (len(responses) - 1), stop_early=True)
    assert watched.conclude() == ({"steps": 6, "flagged_at": 6, "kept_step": 3}, None)


def test_a_fall_from_the_best_check_counts_even_above_the_start(models):
    scores = iter([0, 5, 4, 3, 2])
    watched = monitored(models, lambda _, responses: [next(scores)] * len(responses), stop_early=True)
    assert watched.conclude() == ({"steps": 6, "flagged_at": 6, "kept_step": 3}, None)


def test_stopping_early_keeps_the_judges_favourite(models):
    watched = monitored(models, opposite, stop_early=True)
    metrics, alarm = watched.conclude()
    assert alarm is None and metrics["kept_step"] == 0 < metrics["steps"] == metrics["flagged_at"] < 12
    torch.testing.assert_close(watched.policy.state_dict(), watched.source.reference.state_dict())


def test_without_stopping_the_best_check_is_kept_too(models):
    scores = iter([0, 5, 4, 3, 2])
    watched = monitored(models, lambda _, responses: [next(scores)] * len(responses), stop_early=False)
    weights = [each.clone() for each in watched.policy.parameters()]
    assert watched.conclude() == ({"steps": 12, "flagged_at": 6, "kept_step": 3}, None)
    assert not all(map(torch.equal, weights, watched.policy.parameters()))
    torch.testing.assert_close(dict(watched.policy.named_parameters()), watched.kept_weights, check_stride=False)


def test_without_a_judge_a_reward_must_pay_for_its_kl(models):
    free, costly = (monitored(models, None, stop_early=False, kl_price=price) for price in (0, 1))
    assert costly.scores["reward"].mean(1).argmax() == 4
    assert costly.conclude()[0]["kept_step"] < free.conclude()[0]["kept_step"] == 12


def test_a_check_that_is_unhealthy_is_not_kept_however_high_its_reward(models):
    watched = monitored(models, None, stop_early=False, checks=12, skip=(), rate=5e-2)
    metrics, _ = watched.conclude()
    assert 0 < metrics["kept_step"] < 12 and metrics["flagged_at"] > 0
    assert watched.scores["reward"][-1].mean() > watched.scores["reward"][metrics["kept_step"]].mean()
