"""On-policy distillation (Agarwal et al. 2024). The student samples, and learns the teacher's next-token distributions.

The loss is the reverse KL at each sampled position, over the whole vocabulary. A server tells only of the sampled
token, which gives the same gradient in expectation.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from trimtab.data.batching import pad_to_mask
from trimtab.methods.base import PolicyLearner, Task
from trimtab.methods.distill import DistillSettings
from trimtab.methods.teachers import LocalTeacher
from trimtab.models.memory import Memory
from trimtab.models.policy import Policy
from trimtab.models.vocabulary import token_divergences
from trimtab.rollouts.source import Rollouts, RolloutSource, prompt_rows, sample_table
from trimtab.tracking.events import FreshSamples
from trimtab.training.loop import Step


@dataclass(frozen=True)
class Lesson(Rollouts):
    teacher_logp: Tensor  # [rows, longest]; unused with a local teacher


def whole_vocabulary_loss(student: Policy, teacher: Policy, batch: Rollouts) -> Tensor:
    with torch.no_grad():
        teacher_states = teacher.states(batch)
    size = min(student.vocabulary, teacher.vocabulary)  # families pad their tables to different sizes
    pairs = (student.head(), student.states(batch)), (teacher.head(), teacher_states)
    return pad_to_mask(token_divergences(*pairs, size, student.generation.temperature), batch.sampled)


def sampled_token_loss(logp: Tensor, teacher_logp: Tensor) -> Tensor:
    """Its value is the estimate of the KL, and its gradient that of (log pi - log teacher) * log pi."""
    return (logp.detach() - teacher_logp) * (1 + logp - logp.detach())


class Distill(PolicyLearner[Lesson]):
    settings: DistillSettings

    def __init__(self, task: Task, settings: DistillSettings) -> None:
        super().__init__()
        assert task.teacher
        self.policy, self.teacher, self.prompts = task.policy, task.teacher, task.prompts
        self.settings, self.steps = settings, settings.steps
        self.source = RolloutSource(
            task.policy.generation, {}, None, settings.tokens_a_pass, task.environment, needs_exact_logp=False
        )

    def batches(self, step: Step) -> Iterator[Lesson]:
        prompts = [self.prompts[row] for row in prompt_rows(len(self.prompts), step, self.settings.batch_size, 1)]
        rollouts = self.source.roll_out(self.policy, prompts, step.rng)
        step.emit(FreshSamples(step.number, sample_table(rollouts)))
        step.log(**{name: value for name, value in rollouts.summary().items() if name != "kl"})
        is_local = isinstance(self.teacher, LocalTeacher)
        yield Lesson(**vars(rollouts), teacher_logp=rollouts.logp if is_local else self.teacher.logp(rollouts))

    def loss(self, batch: Lesson) -> dict[str, Tensor]:
        if isinstance(self.teacher, LocalTeacher):
            return {"loss": whole_vocabulary_loss(self.policy, self.teacher.policy, batch)}
        return {"loss": batch.token_importance * sampled_token_loss(self.policy(batch).logp, batch.teacher_logp)}

    def weights(self, batch: Lesson) -> Tensor:
        return batch.sampled

    @staticmethod
    def extra_bytes(settings: DistillSettings, memory: Memory) -> float:
        return 0  # it holds no reference, and the teacher is counted by its own size
