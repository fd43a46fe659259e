"""What the methods that learn from graded responses share: log-probabilities, and the reference's, computed once.

Before its first update the policy is the reference. So it reads all the data then, and no second model is loaded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from itertools import chain
from math import ceil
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
    check_reference_logp: Tensor
    held_out_ratios: Tensor  # once training has finished

    def __init__(self, task: Task, settings: PreferenceSettings) -> None:
        super().__init__()
        assert task.rows is not None and task.held_out_rows is not None
        self.policy, self.settings = task.policy, settings

        @wraps(Comparison, updated=())  # its parameters name the columns
        def record(*cells: Any, **named: Any) -> Comparison:
            return self.as_read(Comparison(*cells, **named))

        self.rows, self.held_out = task.rows.map(record), task.held_out_rows.map(record)
        self.check_rows = task.check_rows.map(record) if task.check_rows else ()
        self.schedule = Epochs(len(self.rows), settings.epochs, settings.batch_size, task.seed)
        self.steps, self.passes, self.visited = self.schedule.steps, settings.epochs, self.schedule.visited()
        self.preparations = ceil(len(self.visited) / ROWS_READ_AT_ONCE)
        self.width = max(len(row.tails) for row in chain(self.rows, self.held_out, self.check_rows))
        for name, rows in {"": self.rows, "held_out_": self.held_out, "check_": self.check_rows}.items():
            # A checkpoint cannot hold an empty tensor.
            self.register_buffer(f"{name}reference_logp", torch.zeros(len(rows) or 1, self.width, dtype=torch.float64))

    def as_read(self, row: Comparison) -> Comparison:
        """Return a row in the form that the loss needs."""
        return row

    @staticmethod
    def accuracy(log_ratios: Tensor, rows: Sequence[Comparison]) -> Tensor:
        """Return one number for each row, whose mean is the accuracy of the implicit reward."""
        raise NotImplementedError

    def row_losses(self, log_ratios: Tensor, rows: Sequence[Comparison]) -> Tensor:
        raise NotImplementedError

    def prepare(self, part: int) -> None:
        rows = self.visited[part * ROWS_READ_AT_ONCE : (part + 1) * ROWS_READ_AT_ONCE]
        self.reference_logp[rows] = self.read(self.rows[row] for row in rows).double()
        if not part:
            self.held_out_reference_logp.copy_(self.read(self.held_out))
        if not part and self.check_rows:
            self.check_reference_logp.copy_(self.read(self.check_rows))

    def check_losses(self) -> Tensor:
        if not self.check_rows:
            return torch.empty(0)
        return self.row_losses(self.read(self.check_rows) - self.check_reference_logp, self.check_rows)

    def read(self, rows: Iterable[Comparison]) -> Tensor:
        return read_logprobs(self.policy, rows, self.width, self.settings.tokens_a_pass)

    def batch_of(self, step: Step) -> WithReference:
        rows = self.schedule.rows(step.number)
        return WithReference([self.rows[row] for row in rows], self.reference_logp[rows])

    def log_ratios(self, batch: WithReference) -> Tensor:
        logp = response_logprobs(self.policy, batch.rows, self.width)
        return logp - batch.reference_logp.to(logp)

    def finish(self, step: int) -> dict[str, float]:
        self.held_out_ratios = self.read(self.held_out) - self.held_out_reference_logp
        return {"accuracy": self.accuracy(self.held_out_ratios, self.held_out).mean().item()}

    def held_out_metrics(self, rows: Sequence[int]) -> dict[str, float]:
        own = [self.held_out[row] for row in rows]
        return {"accuracy": self.accuracy(self.held_out_ratios[list(rows)], own).mean().item()}

    def held_out_gains(self) -> Gains:
        """The starting model's log-ratios are all 0, so its accuracy is that of chance."""
        ratios = self.held_out_ratios
        accuracy, chance = (self.accuracy(each, self.held_out) for each in (ratios, torch.zeros_like(ratios)))
        return Gains(accuracy - chance, accuracy, ratios.abs().amax(1).mean().item())

    @staticmethod
    def extra_bytes(settings: PreferenceSettings, memory: Memory) -> float:
        return 0  # the reference's log-probabilities are stored, so no second model is held
