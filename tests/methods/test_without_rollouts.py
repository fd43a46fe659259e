"""SFT, DPO and KTO on the common loop, against exact answers on the tabular model and hand-worked batches."""

import itertools
import math
import random

import pytest
import torch

from tests import tabular
from tests.learners import Rows, planned
from tests.tabular import BETA, LOG_BASE, LOG_TARGET, SEQUENCES, exact, log_probs, total_variation
from trimtab.config.core import Generation, SFTSettings
from trimtab.data.turns import Demonstration
from trimtab.methods.base import Task
from trimtab.methods.dpo import DPOSettings
from trimtab.methods.kto import KTOSettings
from trimtab.methods.kto.learner import KTO
from trimtab.methods.preference.learner import WithReference
from trimtab.methods.reward_modelling import Comparison, comparison_loss
from trimtab.methods.sft import SFT, as_trajectories, row_losses
from trimtab.models.policy_files import base_policy
from trimtab.training.loop import Step, train
from trimtab.training.randomness import Epochs, generator

RESPONSES, REWARDS = SEQUENCES.tolist(), exact(tabular.reward)
TRAINING = {"learning_rate": 0.05, "max_grad_norm": None, "micro_batch_tokens": 10**6}


def quietly(learner):
    train(learner, 0, lambda event: None)
    return log_probs(learner.policy).detach()


def learner_on(rows, settings):
    policy = tabular.new_policy()
    policy.codec.context = 4
    return planned(settings).build(Task(policy, [], None, 0, rows=Rows(rows), held_out_rows=Rows(rows[:8])))


@pytest.mark.slow
def test_sft_on_draws_from_the_target_reaches_it():
    draws = torch.multinomial(LOG_TARGET.exp(), 400 * 256, replacement=True, generator=generator(0)).tolist()
    rows = [Demonstration([0, *RESPONSES[n]], [False, True, True, True]) for n in draws]
    learner = SFT(tabular.new_policy(), rows, rows[:4000], SFTSettings(epochs=1, batch_size=256, **TRAINING), 0)
    assert total_variation(quietly(learner), LOG_TARGET) <= 0.03
    entropy, cross_entropy = (float(-LOG_TARGET.exp() @ log_p / 3) for log_p in (LOG_TARGET, LOG_BASE))
    assert learner.finish(400) == pytest.approx({"loss": entropy, "loss_base": cross_entropy}, abs=0.03)


@pytest.mark.slow
def test_dpo_on_sampled_pairs_reaches_the_kl_penalised_optimum():
    rng = generator(0)
    pairs = torch.multinomial(LOG_TARGET.exp(), 2 * 400 * 256, replacement=True, generator=rng).view(-1, 2)
    second_wins = torch.rand(len(pairs), generator=rng) < (REWARDS[pairs[:, 1]] - REWARDS[pairs[:, 0]]).sigmoid()
    rows = [
        Comparison([0], [RESPONSES[a], RESPONSES[b]], [int(won)])
        for (a, b), won in zip(pairs.tolist(), second_wins.tolist(), strict=True)
    ]
    result = quietly(learner_on(rows, DPOSettings(beta=BETA, batch_size=256, **TRAINING)))
    assert total_variation(result, LOG_TARGET) <= 0.07


@pytest.mark.slow
def test_the_dpo_loss_over_all_pairs_is_least_at_that_optimum():
    learner = learner_on([Comparison([0], RESPONSES, [0])], DPOSettings(beta=BETA))
    learner.prepare(0)
    everything = WithReference(learner.rows, learner.reference_logp)
    pairs = torch.tensor(list(itertools.permutations(range(125), 2)))
    chance, first_wins = (REWARDS[pairs[:, 0]] - REWARDS[pairs[:, 1]]).sigmoid(), torch.tensor([True, False])
    solver = torch.optim.LBFGS(
        learner.policy.lm.parameters(), max_iter=300, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def loss():
        solver.zero_grad()
        rewards = BETA * learner.log_ratios(everything)[0]
        value = chance @ comparison_loss(rewards[pairs], first_wins.expand(len(pairs), 2))
        value.backward()
        return value

    solver.step(loss)
    assert total_variation(log_probs(learner.policy).detach(), LOG_TARGET) <= 0.001


def moved_batch(learner):
    """The first batch, once the policy has left its reference. Also returns each response's exact log-ratio."""
    learner.prepare(0)
    with torch.no_grad():
        learner.policy.lm.head.weight[:2] += 0.7 * torch.arange(31).cos() + 0.8
    return next(learner.batches(Step(2, 0, lambda event: None))), log_probs(learner.policy) - LOG_BASE


def assert_same_loss_and_gradient(learner, batch, wanted):
    found, weight = learner.means(batch)["loss"], learner.policy.lm.head.weight
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found, weight), torch.autograd.grad(wanted, weight))


def test_dpo_by_hand_with_a_pair_and_a_tie_among_three():
    rows = [
        Comparison([0], [RESPONSES[3], RESPONSES[70]], [1]),
        Comparison([0], [RESPONSES[n] for n in (5, 6, 99)], [0, 2]),
    ]
    learner = learner_on(rows, DPOSettings(beta=0.3, epochs=2))
    learner.prepare(0)
    first = next(learner.batches(Step(1, 0, lambda event: None)))
    assert learner.means(first)["loss"].item() == pytest.approx((math.log(2) + math.log(3)) / 2)

    batch, log_ratio = moved_batch(learner := learner_on(rows, DPOSettings(beta=0.3, epochs=2, batch_size=2)))
    u = 0.3 * log_ratio
    pair, tie = torch.nn.functional.softplus(u[3] - u[70]), u[[5, 6, 99]].logsumexp(0) - (u[5] + u[99]) / 2
    assert_same_loss_and_gradient(learner, batch, (pair + tie) / 2)


@pytest.mark.parametrize(("numbers", "kl_is_positive"), [([0, 1, 6, 30], True), ([124, 99, 62, 0], False)])
def test_kto_by_hand(numbers, kl_is_positive):
    rows = [Comparison([0], [RESPONSES[n]], [0] if n == numbers[0] else []) for n in numbers]
    batch, log_ratio = moved_batch(learner := learner_on(rows, KTOSettings(beta=0.3, epochs=2, batch_size=4)))
    d = log_ratio[numbers]
    z = d.mean().detach().clamp(min=0)  # with one prompt, the mismatched pairs are the same responses
    assert (z > 0) == kl_is_positive
    good, bad = 2 * (1 - (0.3 * (d[0] - z)).sigmoid()), 2 / 3 * (1 - (0.3 * (z - d[1:])).sigmoid())
    assert_same_loss_and_gradient(learner, batch, (good + bad.sum()) / 4)


def test_kto_pairs_each_prompt_with_the_next_rows_response():
    rows = [Comparison([n], [[10 + n]], [0] * (n % 2)) for n in range(5)]
    learner = learner_on(rows, KTOSettings(batch_size=5))
    order = learner.schedule.rows(1)
    wanted = [([a], [[10 + b]]) for a, b in zip(order, order[1:] + order[:1], strict=True)]
    assert [(row.shared, row.tails) for row in learner._mismatched(1)] == wanted


def test_ktos_accuracy_is_the_share_of_good_and_bad_pairs_in_order():
    rows = [Comparison([], [[]], [0] * good) for good in (1, 1, 0, 0, 0)]
    log_ratios = torch.tensor([[-1.0], [-3.0], [-2.0], [-3.0], [-4.0]])
    assert KTO.accuracy(log_ratios, rows).mean().item() == pytest.approx((3 + 1.5) / 6)
    assert KTO.accuracy(torch.zeros(5, 1), rows).tolist() == [0.5] * 5


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_packed_demonstrations_lose_what_each_loses_alone_in_plain_transformers(models, architecture):
    policy, rng = (
        base_policy(models(architecture), "{prompt}", Generation(max_new_tokens=24, temperature=0.5), "fp32"),
        random.Random(0),
    )
    rows = [
        Demonstration(
            [7, 8, *(rng.randrange(300) for _ in range(size))],
            [False, False, *(rng.random() < 0.5 for _ in range(size - 1)), True],
        )
        for size in (1, 3, 9, 20, 20)
    ]
    total = 0
    for ids, trained in rows:
        labels = torch.tensor([[id_ if counts else -100 for id_, counts in zip(ids, trained, strict=True)]])
        total += policy.lm(torch.tensor([ids], device=policy.device), labels=labels.to(policy.device)).loss * sum(
            trained
        )
    wanted = total.item() / sum(sum(row.trained) for row in rows)
    loss = SFT(policy, rows, rows, planned(SFTSettings()), 0).means(as_trajectories(rows, policy.device))["loss"]
    assert loss.item() == pytest.approx(wanted, abs=1e-5) == row_losses(policy, rows).mean().item()


@pytest.mark.parametrize(("size", "epochs", "batch_size"), [(10, 1, 4), (10, 0.35, 3), (7, 2.5, 16), (1, 3, 2)])
def test_a_schedule_takes_every_row_once_an_epoch(size, epochs, batch_size):
    schedule = Epochs(size, epochs, batch_size, seed=3)
    taken = [row for step in range(1, schedule.steps + 1) for row in schedule.rows(step)]
    assert len(taken) == math.ceil(size * epochs) and sorted(set(taken)) == schedule.visited()
    assert {taken.count(row) for row in range(size)} <= {math.floor(epochs), math.ceil(epochs)}
