"""The common loop, with every method on a tiny transformer."""

import logging
import os
import random
import signal
from dataclasses import replace
from pkgutil import resolve_name

import pytest
import torch

from tests.tiny import ilql_on, learner_of, share_of_vowels
from trimtab.config.core import Generation, MonitorSettings, RewardSettings, Training
from trimtab.distributed.ranks import micro_batches
from trimtab.errors import Stopped, TrimtabError
from trimtab.evaluation.alarm import MonitoredLearner
from trimtab.evaluation.measurement import Evaluator
from trimtab.methods.dpg import DPGSettings
from trimtab.methods.grpo import GRPOSettings
from trimtab.methods.grpo.learner import group_advantages, k3
from trimtab.methods.ilql import ILQLSettings
from trimtab.methods.ilql.learner import Episode
from trimtab.methods.masked import whiten
from trimtab.methods.online.learner import adapted_kl_coef
from trimtab.methods.ppo import PPOSettings
from trimtab.methods.ppo.learner import gae, token_rewards, value_loss
from trimtab.methods.reward_modelling import Comparison, RewardModelling
from trimtab.methods.rloo import RLOOSettings
from trimtab.models.policy_files import base_policy
from trimtab.models.reward import RewardModel
from trimtab.scorers.base import from_function
from trimtab.scorers.scoring import Feature
from trimtab.tracking.events import FreshSamples, Metrics, StepDone
from trimtab.training.loop import Step, accumulate, train
from trimtab.training.optimizer import make_optimizer, rate_factor
from trimtab.training.randomness import shuffled

SMALL = {"steps": 6, "batch_size": 8, "learning_rate": 3e-3, "checkpoint_every": 2}
SETTINGS = {
    "reward": RewardSettings(batch_size=4, epochs=2, checkpoint_every=2),
    "ppo": PPOSettings(kl_target=0.01, kl_horizon=8, epochs=2, minibatches=2, **SMALL),
    "rloo": RLOOSettings(**SMALL),
    "grpo": GRPOSettings(**SMALL),
    "dpg": DPGSettings(
        offline=True, proposal_every=2, calibration_samples=1, samples_per_prompt=4, max_prompts=2, **SMALL
    ),
    "ilql": ILQLSettings(target_every=2, head_width=8, **SMALL),
}
every_method = pytest.mark.parametrize("name", SETTINGS)


def build(folder, settings, precision="fp32"):
    rng = random.Random(0)
    rows = [[rng.randrange(2, 300) for _ in range(size)] for size in (1, 2, 20, 40) * 3]
    if isinstance(settings, RewardSettings):
        data = [Comparison([7, 8], [ids, ids[::-1] + [9]], [0]) for ids in rows]  # noqa: RUF005
        return RewardModelling(RewardModel.new(folder, "{prompt}", precision, 0, settings), data, settings)
    generation = Generation(max_new_tokens=10, stop=("e", "t", "d", "s"))
    policy = base_policy(folder, "{prompt}", generation, precision, settings, 0, resolve_name(settings.policy_class))
    if isinstance(settings, ILQLSettings):
        return ilql_on(policy, [Episode([5], ids, [token / 300 for token in ids]) for ids in rows], settings)
    prompts = [policy.codec.prompt(text) for text in ("the food", "we", "it was very")]
    return learner_of(policy, prompts, share_of_vowels, settings)


class Folders:
    def __init__(self, root):
        self.root = root

    def latest(self):
        return max(((int(path.name), path) for path in self.root.iterdir()), default=None)

    def save(self, step, write):
        (self.root / str(step)).mkdir()
        write(self.root / str(step))

    def wait(self):
        pass


def logged(method):
    events = []
    train(method, 0, events.append)
    return [event.values for event in events if isinstance(event, Metrics)]


@every_method
@pytest.mark.parametrize("budget", [1, 12])
def test_a_split_batch_gives_the_same_gradient(models, name, budget):
    def gradient(tokens):
        method = build(models(), replace(SETTINGS[name], micro_batch_tokens=tokens))
        batch = next(method.batches(Step(1, 0, lambda event: None)))
        assert (len(micro_batches(batch.lengths(), tokens)) == 1) == (tokens > 1000)
        return accumulate(method, batch)["loss"], [p.grad for p in method.parameters() if p.grad is not None]

    torch.testing.assert_close(gradient(budget), gradient(10_000), atol=1e-5, rtol=1e-4)


@every_method
def test_a_stopped_run_resumes_to_the_same_state(models, name, tmp_path):
    def stop_in_step_three(event):
        if event == StepDone(3, 6):
            os.kill(os.getpid(), signal.SIGTERM)

    whole, resumed = build(models(), SETTINGS[name]), build(models(), SETTINGS[name])
    assert train(whole, 0, lambda event: None) == 0
    with pytest.raises(Stopped, match="after step 3"):
        train(build(models(), SETTINGS[name]), 0, stop_in_step_three, Folders(tmp_path))
    assert train(resumed, 0, lambda event: None, Folders(tmp_path)) == 3
    tolerance = 1e-3 if torch.cuda.is_available() else 0
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_before_the_first_update_the_ratio_is_one_despite_dropout(models, architecture):
    folder = models(architecture, **({"attention_dropout": 0.5} if architecture == "llama" else {}))
    first, *_, last = logged(build(folder, PPOSettings(clip=1e-4, **SMALL)))
    assert first["kl"] == pytest.approx(0, abs=1e-5) and first["clipped"] == 0
    assert abs(last["kl"]) > 1e-3, "the reference must not move with the policy"


def test_a_response_without_a_stop_token_gets_the_penalty(models):
    method, events = build(models(), PPOSettings(steps=1)), []
    train(method, 0, events.append)
    [rows] = [event.rows for event in events if isinstance(event, FreshSamples)]
    assert {row["response"].endswith(tuple("etds")) == (row["reward"] != -1) for row in rows} == {True}
    assert len({row["reward"] == -1 for row in rows}) == 2


def test_the_kl_coefficient_follows_its_target(models):
    assert adapted_kl_coef(torch.tensor(1.0), torch.tensor([0.0, 6.6, 60]), 6, 0.5).tolist() == pytest.approx(
        [0.9, 1.05, 1.1]
    )
    assert logged(build(models(), SETTINGS["ppo"]))[1]["kl_coef"] == pytest.approx(0.08)


def test_a_lasting_negative_kl_is_reported(models, caplog):
    method = build(models(), PPOSettings())
    with caplog.at_level(logging.WARNING, "trimtab"):
        for _ in range(8):
            method._track_kl(torch.tensor(-1.0))
    assert "below zero" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"max_token_kl": 0.5, "learning_rate": 1.0}, "run away"), ({"learning_rate": 1e30}, "not finite")],
)
def test_a_run_that_blows_up_says_why(models, changes, message):
    with pytest.raises(TrimtabError, match=f"{message}.*learning_rate"):
        logged(build(models(), replace(SETTINGS["rloo"], **changes)))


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


@pytest.mark.parametrize(
    ("schedule", "after_warm_up"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_schedules(schedule, after_warm_up):
    factors = [rate_factor(Training(schedule=schedule, warmup_steps=2), step, 6) for step in range(1, 7)]
    assert factors == pytest.approx([0.5, 1, *after_warm_up], abs=1e-4)


@pytest.mark.parametrize(("name", "wanted"), [("adam", 0.9), ("adamw", 0.85), ("sgd", 0.75)])
def test_each_optimiser_takes_its_own_first_step(name, wanted):
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.tensor([2.0])
    make_optimizer([{"params": [weight]}], Training(optimizer=name, learning_rate=0.1, weight_decay=0.5)).step()
    assert weight.item() == pytest.approx(wanted)


@pytest.mark.parametrize("count", [1, 5, 32])
def test_each_epoch_visits_every_row_once(count):
    order = [row for start in range(0, 3 * count, 3) for row in shuffled(count, 7, start, start + 3)]
    assert [sorted(order[n * count : (n + 1) * count]) for n in range(3)] == [list(range(count))] * 3


def monitored(models, judge, stop_early):
    policy = base_policy(models(), "{prompt}", Generation(max_new_tokens=8), "fp32")
    settings = RLOOSettings(steps=12, learning_rate=1e-2, kl_coef=0.0, schedule="constant")
    prompts = [policy.codec.prompt(f"the {n}") for n in range(20)]
    method = learner_of(policy, prompts, share_of_vowels, settings)
    evaluator = Evaluator(method.environment, [Feature("judge", from_function(judge))])
    watched = MonitoredLearner(method, policy, evaluator, prompts, MonitorSettings(stop_early=stop_early), 0)
    train(watched, 0, lambda event: None)
    return watched


def opposite(prompts, responses):
    return [-share for share in share_of_vowels(prompts, responses)]


def test_a_falling_judge_raises_the_alarm(models):
    metrics, alarm = monitored(models, opposite, stop_early=False).conclude()
    assert "judge's score fell" in alarm and metrics["flagged_at"] > 0 and metrics["steps"] == 12


def test_an_agreeing_judge_does_not(models):
    metrics, _ = monitored(models, share_of_vowels, stop_early=True).conclude()
    assert metrics == {"steps": 12, "flagged_at": 0, "kept_step": 12}


def test_stopping_early_keeps_the_judges_favourite(models):
    watched = monitored(models, opposite, stop_early=True)
    metrics, alarm = watched.conclude()
    assert alarm is None and metrics["kept_step"] == 0 < metrics["steps"] == metrics["flagged_at"] < 12
    torch.testing.assert_close(watched.policy.state_dict(), watched.evaluator.environment.base.state_dict())
