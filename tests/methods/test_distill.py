"""On-policy distillation, against a teacher that the tabular model can match exactly."""

import pytest
import torch

from tests import tabular
from tests.learners import planned, rolled_out
from tests.tabular import LOG_BASE, PROMPT, TRAINING, log_probs, total_variation
from trimtab.config.core import Generation
from trimtab.methods.base import Task
from trimtab.methods.distill import DistillSettings
from trimtab.methods.distill.learner import sampled_token_loss, whole_vocabulary_loss
from trimtab.methods.teachers import LocalTeacher
from trimtab.models import half_precision, vocabulary
from trimtab.models.policy_files import base_policy
from trimtab.training.loop import train
from trimtab.training.randomness import generator


def tabular_teacher():
    policy, row, token = tabular.new_policy(), torch.arange(31).double(), torch.arange(5).double()
    policy.lm.head.weight.data = 1.5 * torch.cos(2 + 0.9 * row + 1.3 * token[:, None])
    return policy.freeze()


class SampledTokensOnly:
    """All that a server tells."""

    def __init__(self, policy):
        self.logp = LocalTeacher(policy).logp


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LocalTeacher, SampledTokensOnly])
def test_the_student_becomes_its_teacher(kind):
    student, teacher = tabular.new_policy(), tabular_teacher()
    assert total_variation(LOG_BASE, log_probs(teacher)) == pytest.approx(0.627, abs=1e-3)
    learner = planned(DistillSettings(**TRAINING)).build(Task(student, [PROMPT], None, 0, teacher=kind(teacher)))
    train(learner, 0, lambda event: None)
    assert total_variation(log_probs(student).detach(), log_probs(teacher)) <= 0.02


def test_both_losses_have_the_same_expected_value_and_gradient():
    student, teacher, every = tabular.new_policy(), tabular_teacher(), tabular.everything()
    chances, table = LOG_BASE.exp(), student.lm.head.weight
    whole = chances @ whole_vocabulary_loss(student, teacher, every).sum(1)
    sampled = chances @ sampled_token_loss(student(every).logp, teacher.read(every).logp).sum(1)
    assert whole.item() == pytest.approx(sampled.item()) == float(chances @ (LOG_BASE - log_probs(teacher)))
    torch.testing.assert_close(*(torch.autograd.grad(loss, table)[0] for loss in (whole, sampled)))


def test_chunks_and_a_wider_table_change_nothing(models, monkeypatch):
    generation = Generation(max_new_tokens=7, temperature=0.7)
    student = base_policy(models("llama"), "{prompt}", generation, "fp32")
    teacher = base_policy(models("gpt2", vocab_size=320), "{prompt}", generation, "fp32").freeze()
    batch = rolled_out(student, [student.codec.prompt(text) for text in ("the food", "we", "it was")], generator(0))

    plain = []
    for prompt, ids in zip(batch.prompts, batch.ids(), strict=True):
        ours, theirs = (
            (
                each.lm(torch.tensor([prompt.ids + ids], device=each.device)).logits[0, len(prompt.ids) - 1 : -1, :310]
                / 0.7
            )
            for each in (student, teacher)
        )
        plain.append(
            torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=z) for z in (ours, theirs)))
        )
    monkeypatch.setattr(vocabulary, "CHUNK_LOGITS", 5 * 310)
    monkeypatch.setattr(half_precision, "CPU_CHUNK", 2 * 310)
    chunked, weight = whole_vocabulary_loss(student, teacher, batch)[batch.sampled], student.lm.lm_head.weight
    torch.testing.assert_close(chunked, torch.cat(plain), atol=1e-5, rtol=1e-4)
    gradients = (torch.autograd.grad(loss.sum(), weight)[0] for loss in (chunked, torch.cat(plain)))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
