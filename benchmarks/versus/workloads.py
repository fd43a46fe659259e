"""What each method trains on, and for how long. It is the same for both sides."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

KL_BUDGET = 10  # nats a response, for PPO


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    measure: str
    batch_size: int  # dialogues, pairs or responses
    group: int = 1  # responses to a prompt
    new_tokens: int = 32
    steps: int = 20
    steps_between_checks: int = 5
    target: float | None = None  # without one, it is the last quality of whichever side ends worse
    peer_rate: float | None = None  # where TRL learns better at another rate than trimtab's default

    @property
    def sign(self) -> int:
        """Times this, a higher quality is better."""
        return -1 if self.measure in ("loss", "KL") else 1

    def reaches(self, quality: float, target: float) -> bool:
        return self.sign * quality >= self.sign * target


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("sft", "SFT", "loss", 8),
        Workload("dpo", "DPO", "loss", 4),
        Workload("grpo", "GRPO", "reward", 16, group=8, new_tokens=128),
        Workload("agent", "Agent", "reward", 16, group=4, new_tokens=48),
        Workload("distill", "Distillation", "KL", 8, new_tokens=64),
        Workload("reward", "Reward model", "loss", 8, steps=64, steps_between_checks=8, target=0.15),
        Workload("ppo", "PPO", "positive share", 32, 4, steps=30, steps_between_checks=2, target=0.9, peer_rate=5e-5),
    )
}


class Task(NamedTuple):
    model: Path
    rows: list
    held_out: list
    helper: Path | None = None  # a reward model, a teacher, or the file of the agent's tools


@dataclass(frozen=True)
class Run:
    workload: Workload
    task: Task
    seed: int
    bf16: bool
    weights: Path  # where the runner leaves them for the referee
    counts_products: bool = False  # which slows it, so such a run is not timed
