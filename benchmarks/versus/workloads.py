"""What each method must reach, and with how much. All of it is fixed before a race, and is the same for both sides."""

from dataclasses import dataclass
from pathlib import Path

PAIRS, TEXTS, PROMPTS, SAMPLES = 8, 16, 8, 4  # in one step
NEW_TOKENS, KL_COEF, DPO_BETA = 32, 0.05, 0.1
KL_BUDGET = 10  # nats a response


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    measure: str
    target: float
    rates: tuple[float, ...]  # the learning rates that each side tries, in this order
    most_steps: int
    steps_between_checks: int
    warmup_steps: int = 0
    reads_ahead: bool = False  # trimtab's first step reads the rows of all the steps that are planned

    def is_reached_by(self, quality: float) -> bool:
        return quality <= self.target if self.measure == "loss" else quality >= self.target


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("reward", "Reward model", "loss", 0.15, (1e-4, 2e-4), 64, 8, warmup_steps=10),
        Workload("sft", "SFT", "loss", 3.8, (1e-4, 2e-4), 64, 8),
        Workload("dpo", "DPO", "loss", 0.3, (4e-5, 2e-5), 32, 4, reads_ahead=True),
        # At 2e-4, either side can pass the KL budget within four steps.
        *(Workload(name, name.upper(), "positive share", 0.9, (1e-4, 5e-5), 30, 2) for name in ("rloo", "grpo", "ppo")),
    )
}


@dataclass(frozen=True)
class Run:
    workload: Workload
    model: Path
    reward_model: Path | None
    rows: list  # token ids: a prompt, a text, or a prompt with its chosen and rejected responses
    rate: float
    seed: int
    steps: int
    bf16: bool
    weights: Path  # where the runner leaves them for the referee
