"""What the methods that learn from graded responses share: log-probabilities, and the reference's, computed once.

Before its first update the policy is the reference. So it reads all the data then, and no second model is loaded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from trimtab.data.batching import INFERENCE_TOKENS, batched, pad_to_mask
from trimtab.distributed import ranks
from trimtab.methods.base import PolicyLearner, Task
from trimtab.methods.preference import PreferenceSettings
from trimtab.methods.reward_modelling import Comparison, Comparisons
from trimtab.models.memory import Memory
from trimtab.models.policy import Policy
from trimtab.training.loop import Gains, Step
from trimtab.training.randomness import Epochs

ROWS_READ_AT_ONCE = 1024


@dataclass(frozen=True)
class WithReference(Comparisons):
    reference_logp: Tensor  # [rows, most responses]


def response_logprobs(policy: Policy, rows: Sequence[Comparison], width: int) -> Tensor:
    """Return each response's log-probability: [rows, width], with 0 in the gaps. A row's prompt is computed once."""
    logp = policy.taught_logprobs(Comparisons(list(rows)).responses(policy.device)).sum(1)
    present = torch.arange(width) < torch.tensor([len(row.tails) for row in rows])[:, None]
    return pad_to_mask(logp, present.to(policy.device))


@torch.no_grad()
def read_logprobs(policy: Policy, rows: Iterable[Comparison], width: int, budget: int = INFERENCE_TOKENS) -> Tensor:
    """Return `response_logprobs` for any number of rows, on the CPU and without gradients."""

    def read(chunk: list[Comparison]) -> Tensor:
        def compute(part: range) -> list[Tensor]:
            return [response_logprobs(policy, chunk[part.start : part.stop], width)]

        return ranks.gathered(compute, policy.sizes(Comparisons(chunk)), budget)[0].cpu()

    return torch.cat([read(chunk) for chunk in batched(rows, ROWS_READ_AT_ONCE)])


class PreferenceLearner(PolicyLearner[Any]):
    settings: PreferenceSettings
    reference_logp: Tensor  # [rows, most responses]
    held_out_reference_logp: Tensor
    held_out_ratios: Tensor  # once training has finished

    def __init__(self, task: Task, settings: PreferenceSettings) -> None:
        super().__init__()
        assert task.rows is not None and task.held_out_rows is not None
        self.policy, self.settings = task.policy, settings
        self.rows, self.held_out = task.rows.map(Comparison), task.held_out_rows.map(Comparison)
        self.schedule = Epochs(len(self.rows), settings.epochs, settings.batch_size, task.seed)
        self.steps, self.width = self.schedule.steps, max(len(row.tails) for row in chain(self.rows, self.held_out))
        self.register_buffer("reference_logp", torch.zeros(len(self.rows), self.width, dtype=torch.float64))
        self.register_buffer("held_out_reference_logp", self.reference_logp.new_zeros(len(self.held_out), self.width))

    @staticmethod
    def accuracy(log_ratios: Tensor, rows: Sequence[Comparison]) -> Tensor:
        """Return one number for each row, whose mean is the accuracy of the implicit reward."""
        raise NotImplementedError

    def read_reference(self) -> None:
        visited = self.schedule.visited()
        self.reference_logp[visited] = self.read(self.rows[row] for row in visited).double()
        self.held_out_reference_logp.copy_(self.read(self.held_out))

    def read(self, rows: Iterable[Comparison]) -> Tensor:
        return read_logprobs(self.policy, rows, self.width, self.settings.tokens_a_pass)

    def batch_of(self, step: Step) -> WithReference:
        if step.number == 1:
            self.read_reference()
        rows = self.schedule.rows(step.number)
        return WithReference([self.rows[row] for row in rows], self.reference_logp[rows])

    def log_ratios(self, batch: WithReference) -> Tensor:
        logp = response_logprobs(self.policy, batch.rows, self.width)
        return logp - batch.reference_logp.to(logp)

    def finish(self, step: int) -> dict[str, float]:
        self.held_out_ratios = self.read(self.held_out) - self.held_out_reference_logp
        return {"accuracy": self.accuracy(self.held_out_ratios, self.held_out).mean().item()}

    def held_out_gains(self) -> Gains:
        """The starting model's log-ratios are all 0, so its accuracy is that of chance."""
        ratios = self.held_out_ratios
        gains = self.accuracy(ratios, self.held_out) - self.accuracy(torch.zeros_like(ratios), self.held_out)
        return Gains(gains, ratios.abs().amax(1).mean().item())

    @staticmethod
    def extra_bytes(settings: PreferenceSettings, memory: Memory) -> float:
        return 0  # the reference's log-probabilities are stored, so no second model is held

    @staticmethod
    def row_logprobs(policy: Policy, rows: Any) -> Tensor:
        comparisons = rows.map(Comparison)
        return read_logprobs(policy, comparisons, max(len(row.tails) for row in comparisons))

    @classmethod
    def row_accuracy(cls, log_ratios: Tensor, rows: Any) -> Tensor:
        return cls.accuracy(log_ratios, rows.map(Comparison))
