"""What the policy-gradient methods share, on a tiny transformer."""

import logging

import pytest
import torch

from tests.training.test_training import SETTINGS, SMALL, build, logged
from trimtab.methods.online.learner import adapted_kl_coef
from trimtab.methods.ppo import PPOSettings
from trimtab.tracking.events import FreshSamples
from trimtab.training.loop import train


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
