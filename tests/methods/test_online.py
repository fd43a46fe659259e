"""What the policy-gradient methods share, on a tiny transformer."""

import logging

import pytest
import torch

from tests import tabular
from tests.learners import learner_of
from tests.training.test_training import SETTINGS, SMALL, build, logged
from trimtab.methods.grpo import GRPOSettings
from trimtab.methods.online import learner
from trimtab.methods.online.learner import adapted_kl_coef
from trimtab.methods.ppo import PPOSettings
from trimtab.methods.rloo import RLOOSettings
from trimtab.tracking.events import FreshSamples
from trimtab.training.loop import Step, accumulate, train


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


def test_a_kl_that_has_no_price_is_logged_at_every_step_from_a_few_rows(models, monkeypatch):
    def tuned():
        method, rows = build(models(), GRPOSettings(kl_coef=0, steps=4, batch_size=32, learning_rate=0.01)), []
        method.reference.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0].prompts)))
        return method.policy.state_dict(), [values["kl"] for values in logged(method)], sum(rows)

    weights, kl, rows = tuned()
    assert rows == 4 * 4 and kl[0] == pytest.approx(0, abs=1e-5) and kl[-1] > 0.1
    monkeypatch.setattr(learner, "KL_SPACING", 1)
    same_weights, _, rows = tuned()
    assert rows == 4 * 32
    torch.testing.assert_close(weights, same_weights, atol=0, rtol=0)


@pytest.mark.parametrize("kind", [RLOOSettings, GRPOSettings])
@pytest.mark.parametrize("reward", [tabular.has_zero, lambda _, responses: [0.1] * len(responses)], ids=["some", "all"])
def test_skipping_tied_groups_leaves_the_gradient_as_it_is(kind, reward):
    def step(skip):
        settings = kind(kl_coef=0, batch_size=60, samples_per_prompt=3, skip_tied_groups=skip)
        method = learner_of(tabular.new_policy(end=4), [tabular.PROMPT], reward, settings)
        batch = next(method.batches(Step(1, 0, lambda event: None)))
        accumulate(method, batch)
        return len(batch.prompts), method.policy.lm.head.weight.grad

    (rows, gradient), (_, wanted) = step(skip=True), step(skip=False)
    assert rows < 50
    torch.testing.assert_close(gradient, wanted, atol=1e-9, rtol=0)
