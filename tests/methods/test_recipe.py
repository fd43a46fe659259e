"""The choices of a policy-gradient step, and DPO's other losses, on numbers that can be checked by hand."""

import math

import pytest
import torch

from tests import tabular
from tests.learners import learner_of
from trimtab.data.content import Prompt
from trimtab.methods.dpo.learner import apo_zero_loss, response_lengths, whole_responses
from trimtab.methods.grpo import GRPOSettings
from trimtab.methods.grpo.learner import cispo_loss, group_advantages, response_ratio
from trimtab.methods.online.learner import clipped_loss, without_gain_from_cuts
from trimtab.methods.reward_modelling import Comparison
from trimtab.training.loop import Step


def test_each_side_of_the_ratio_has_its_own_clip():
    loss = clipped_loss(torch.tensor([2.0, 0.5]).log(), torch.tensor([1.0, -1.0]), 0.2, 0.28)
    assert loss.tolist() == pytest.approx([-1.28, 0.8])


def test_cispo_caps_the_weight_and_keeps_the_gradient():
    logp = torch.zeros(2, requires_grad=True)
    cispo_loss(logp, logp + torch.tensor([10.0, 0.5]).log(), torch.tensor(2.0), 4).sum().backward()
    assert logp.grad.tolist() == pytest.approx([-10, -1])


def test_gspo_gives_each_token_the_geometric_mean_of_the_sampled_ones():
    ratios = response_ratio(torch.tensor([[8.0, 1, 0.5]]).log(), torch.tensor([[True, False, True]])).exp()
    assert ratios[0].tolist() == pytest.approx([2, 2, 2])


@pytest.mark.parametrize(
    ("scale", "wanted"), [("none", [1, 2]), ("group", [0.5**0.5] * 2), ("batch", [(3 / 11) ** 0.5, (12 / 11) ** 0.5])]
)
def test_scaling(scale, wanted):
    assert group_advantages(torch.tensor([[0.0, 2], [0, 4]]), scale)[:, 1].tolist() == pytest.approx(wanted, abs=1e-3)


def test_a_cut_response_never_beats_the_whole_ones():
    rewards = torch.tensor([[1.0, 0, 1, 0], [1, 0, 1, 0]])
    is_cut = torch.tensor([[False, False, True, True], [True] * 4])
    assert without_gain_from_cuts(rewards, is_cut, mask=False).tolist() == [[1, 0, 0.5, 0], [1, 0, 1, 0]]
    assert without_gain_from_cuts(rewards, is_cut, mask=True).tolist() == [[1, 0, 0.5, 0.5], [0] * 4]


@pytest.mark.parametrize("is_chat", [False, True])
def test_only_a_chat_answer_is_meant_to_end(is_chat):
    policy = tabular.new_policy(end=0)
    policy.codec.is_chat = lambda prompt: is_chat
    settings = GRPOSettings(kl_coef=0.1, batch_size=64, samples_per_prompt=64)
    learner = learner_of(policy, [tabular.PROMPT], lambda _, texts: list(map(len, texts)), settings)
    batch = next(learner.batches(Step(1, 0, lambda event: None)))
    assert (batch.advantages[~batch.finished] > 1e-6).any() != is_chat


@pytest.mark.parametrize(("refills", "least", "most"), [(0, 0, 7), (16, 8, 16)])
def test_tied_groups_give_way_to_new_prompts(refills, least, most):
    def reward(prompts, responses):  # only one prompt in eight can teach
        return [int(text, 5) * (prompt == "0") for prompt, text in zip(prompts, responses, strict=True)]

    prompts = [Prompt(str(number), tabular.PROMPT.ids) for number in range(8)]
    learner = learner_of(tabular.new_policy(), prompts, reward, GRPOSettings(kl_coef=0, batch_size=64, refills=refills))
    batch = next(learner.batches(step := Step(1, 0, lambda event: None)))
    assert least <= len(batch.prompts) / 4 <= most and {each.content for each in batch.prompts} == {"0"}
    assert step.logged["tied_groups"] == [7 / 8]  # of the first draw, as the reward is


def test_apo_zero():
    rewards, best = torch.tensor([[math.log(3), 0, -math.inf]]), torch.tensor([[True, False, False]])
    assert apo_zero_loss(rewards, best).tolist() == pytest.approx([0.25 + 0.5])


def test_a_whole_response_has_the_tokens_that_both_start_with():
    row = whole_responses(Comparison([1, 2, 3], [[4], [5, 6, 7]], [0], 1, [[True], [True, False, True]]))
    assert (row.shared, row.tails, response_lengths(row)) == ([1, 2], [[3, 4], [3, 5, 6, 7]], [2, 3])
