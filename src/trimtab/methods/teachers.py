"""A model that a policy imitates. It reads the policy's own token ids, so the two must share a tokenizer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from trimtab.data.codec import Codec
from trimtab.data.content import Prompt
from trimtab.errors import InputError
from trimtab.models.policy import Policy, Trajectories
from trimtab.rollouts.source import Rollouts, RolloutSource

if TYPE_CHECKING:  # the training core runs without pydantic
    from trimtab.config.schema import Config
    from trimtab.models.roles import Models
    from trimtab.scorers.loading import Scorers

# Two tokenizers can share a vocabulary and still cut text differently.
PROBE = "Hello, world!\n\n  It's 3.14159, naïve 1234567 f(x)=y;\t你好"
OTHER_TOKENIZER = (
    "policy.teacher has another tokenizer than `model`, so it cannot read the student's tokens. Choose a teacher of "
    "the same family, or use its answers as data.demonstrations."
)


class Teacher(Protocol):
    def logp(self, trajectories: Trajectories) -> Tensor:
        """Return its log-probability of each sampled token: [rows, longest]."""

    def sample(self, source: RolloutSource, prompts: Sequence[Prompt], rng: torch.Generator) -> Rollouts | None:
        """Return its own responses, or None if it cannot give them."""


class LocalTeacher(torch.nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def logp(self, trajectories: Trajectories) -> Tensor:
        return self.policy.read(trajectories).logp

    def sample(self, source: RolloutSource, prompts: Sequence[Prompt], rng: torch.Generator) -> Rollouts:
        return source.sample(self.policy, prompts, rng)


def load_teacher(config: "Config", models: "Models", scorers: "Scorers") -> Teacher:
    named = config.policy.named_teacher()
    if isinstance(named, str):
        return LocalTeacher(models.load_plain(models.sources.model(named)))
    assert named
    server = named.load(scorers)
    server.check(Codec.of(models.original(weights=False), config.data))  # it may serve another model by now
    return server


def has_same_tokens(student: Codec, teacher: Codec) -> bool:
    """The teacher may know more tokens."""
    ours, theirs = (codec.tokenizer.get_vocab().items() for codec in (student, teacher))
    return ours <= theirs and student.ids(PROBE) == teacher.ids(PROBE)


def check_local_teacher(student: Codec, teacher: Codec, longest: int) -> None:
    if not has_same_tokens(student, teacher):
        raise InputError(OTHER_TOKENIZER)
    if teacher.context < min(longest, student.context):
        raise InputError(
            f"policy.teacher reads at most {teacher.context:,} tokens. "
            "Lower data.max_length or generation.max_new_tokens, until their sum fits."
        )


def kl_to(teacher: Teacher, rollouts: Rollouts) -> Tensor:
    """Estimate each response's KL to the teacher from its own tokens, in nats: [rows]."""
    return (rollouts.logp - teacher.logp(rollouts)).sum(1).double().cpu()
