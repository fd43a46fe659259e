"""Choose the best run of a sweep, by what `evaluate` measured. The gate then tests it on other prompts."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trimtab.config.grid import Combination, describe
from trimtab.config.schema import Config
from trimtab.gate.decision import standing_faults
from trimtab.models.lineage import tuned_by
from trimtab.operations.comparison import shared_scores
from trimtab.runtime.execution import Record
from trimtab.stages.catalog import by_full_name

log = logging.getLogger(__name__)


@dataclass
class SweepRun:
    combination: Combination
    config: Config
    outcome: Record = field(default_factory=dict)

    @property
    def label(self) -> str:
        return describe(self.combination)

    @property
    def stages(self) -> dict[str, Record]:
        return self.outcome.get("stages", {})

    @property
    def metrics(self) -> dict[str, float]:
        return self.stages.get("evaluate", {}).get("metrics", {})

    @property
    def scorers(self) -> dict[str, object]:
        reward = self.stages.get("train-reward", {}).get("uri") or self.config.reward.scorer
        return {"judge": self.config.evaluate.judge, "reward_raw": reward}


class Measure(NamedTuple):
    name: str
    of: Callable[[SweepRun], float]  # higher is better


def measure_for(runs: Sequence[SweepRun]) -> Measure:
    """Return the first measure that all the runs have, in the order in which the gate picks its referee."""

    def all_have(name: str, stage: str = "evaluate") -> bool:
        return all(name in run.stages.get(stage, {}).get("metrics", {}) for run in runs)

    if all(run.config.policy.named_constraints() and not run.config.has_reward for run in runs):
        return Measure("closeness to the constraints' targets", _closeness)
    if name := next(filter(all_have, shared_scores([run.scorers for run in runs])), None):
        return Measure(name, lambda run: run.metrics[name])
    if all_have("win_rate"):
        log.warning("The runs have different rewards, so each is ranked by its own. Set evaluate.judge to use one.")
        return Measure("win_rate", lambda run: run.metrics["win_rate"])
    if all_have("teacher_kl"):
        return Measure("teacher_kl", lambda run: -run.metrics["teacher_kl"])
    title = "accuracy" if all_have("accuracy", "tune-policy") else "loss"
    return Measure(title, lambda run: run.stages[tuned_by(run.stages)]["metrics"].get("sweep_score", -math.inf))


def best_of(runs: Sequence[SweepRun], measure: Measure) -> SweepRun:
    """A run that has an alarm or breaks a limit would be refused, so it ranks below all that do not."""

    def rank(run: SweepRun) -> tuple[bool, float]:
        metrics = {stage: result["metrics"] for stage, result in run.stages.items()}
        return not standing_faults(run.config, by_full_name(metrics)), measure.of(run)

    return max(runs, key=rank)


def _closeness(run: SweepRun) -> float:
    names = run.config.policy.named_constraints()
    return -sum(abs(run.metrics.get(name, math.inf) - run.metrics[f"{name}_target"]) for name in names)
