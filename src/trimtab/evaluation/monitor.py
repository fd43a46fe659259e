"""Watch a model while it trains, on rows that are set aside, and keep its best sound weights.

A check is sound if the model is healthy and has not gamed its reward. The weights that are kept are those of the last
sound check that is not clearly worse than the best, since a few rows cannot tell close checks apart.
"""

import logging
from collections.abc import Iterator
from functools import cached_property
from math import ceil
from typing import Any

import torch
from torch import Tensor

from trimtab.config.core import MonitorSettings
from trimtab.evaluation.alarm import WATCHED, gaming
from trimtab.evaluation.health import FAULTS, Health, Readings, faults_in
from trimtab.evaluation.intervals import Resampling, clustered_mean
from trimtab.evaluation.measurement import Columns, comparable, measured, measurements
from trimtab.models.policy import Policy
from trimtab.rollouts.source import RolloutSource, sample_table
from trimtab.sampling.sampler import sampling_as
from trimtab.tracking.events import FreshSamples, Metrics
from trimtab.training.loop import Learner, Step
from trimtab.training.randomness import generator

log = logging.getLogger(__name__)

WORSE_BY_CHANCE = 0.05  # how often a check that is as good as the best is taken for a worse one
SHOWN = 4  # responses of each check
NONE = -1


class MonitoredLearner(Learner[Any]):
    """Wraps a learner, and checks its policy at intervals, always on the same prompts and seed."""

    best: Tensor  # the index of the sound check with the highest score, or NONE
    kept: Tensor  # that of the check whose weights are kept, or NONE
    taken: Tensor  # the number of checks so far
    flagged_at: Tensor  # the step of the first alarm, or 0

    def __init__(
        self,
        method: Learner[Any],
        policy: Policy,
        source: RolloutSource,
        health: Health,
        settings: MonitorSettings,
        seed: int,
    ) -> None:
        super().__init__()
        self.method, self.settings, self.steps = method, method.settings, method.steps
        self.policy, self.source, self.health, self.seed = policy, source, health, seed
        self.reference = source.reference  # registered as a submodule, so that FSDP shards it too
        self.preparations, self.stops_early = method.preparations, settings.stop_early
        checks = settings.checks_for(method.passes)
        self.check_steps = sorted({ceil(check * self.steps / checks) for check in range(checks + 1)})
        for name, value in {"best": NONE, "kept": NONE, "taken": 0, "flagged_at": 0}.items():
            self.register_buffer(name, torch.tensor(value))

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.float64)

        samples, count = len(health.prompts), len(self.check_steps)
        self.scores = {name: zeros(count, samples) for name in (*WATCHED, "kl") if name in (*source.scorers, "kl")}
        self.scores["loss"] = zeros(count, len(method.check_rows))
        self.start: Readings = {name: zeros(samples) for name in FAULTS}  # the health of the untuned model
        self.start |= {"text_loss": zeros(len(health.texts)), "guessing": zeros(1)}

    @cached_property
    def kept_weights(self) -> dict[str, Tensor]:
        """They are made on first use, which is after sharding, so that each rank holds only its own part."""
        return {name: tensor.detach().clone() for name, tensor in self._weights().items()}

    def checkpointed(self) -> dict[str, Tensor]:
        records = {"kept_weights": self.kept_weights, "scores": self.scores, "start": self.start}
        own = {f"{kind}.{name}": each for kind in records for name, each in records[kind].items() if each.numel()}
        return super().checkpointed() | own

    def prepare(self, part: int) -> None:
        self.method.prepare(part)

    def batches(self, step: Step) -> Iterator[Any]:
        if step.number == 1:
            self._check(step, 0)
        yield from self.method.batches(step)
        if step.number in self.check_steps:
            self._check(step, step.number)

    def loss(self, batch: Any) -> dict[str, Tensor]:
        return self.method.loss(batch)

    def weights(self, batch: Any) -> Tensor:
        return self.method.weights(batch)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return self.method.parameter_groups()

    def is_done(self) -> bool:
        return self.stops_early and bool(self.flagged_at)

    @property
    def is_unsound(self) -> bool:
        """Whether every check raised the alarm, so that the last weights stay for want of better."""
        return bool(self.kept == NONE)

    def conclude(self) -> tuple[dict[str, int], str | None]:
        """Give the policy the kept weights. Return metrics, and how it has gamed its reward if no check was sound."""
        last, kept = int(self.taken) - 1, int(self.kept)
        metrics = {"steps": self.check_steps[last], "flagged_at": int(self.flagged_at)}
        metrics["kept_step"] = self.check_steps[last if kept == NONE else kept]
        if kept not in (NONE, last):
            _copy(self.kept_weights, self._weights())
            log.warning("Of %(steps)d steps, the weights of step %(kept_step)d did best, and are kept.", metrics)
        return metrics, self._gaming(0, last) if kept == NONE else None

    def _check(self, step: Step, number: int) -> None:
        index, rng = int(self.taken), generator("check", self.seed)
        with sampling_as(self.policy, self.source.generation):
            rollouts = self.source.roll_out(self.policy, self.health.prompts, rng)
        columns, readings = measurements(rollouts), self.health.readings(self.policy, rollouts)
        columns["loss"] = self.method.check_losses().double().cpu()
        for name, scores in self.scores.items():
            scores[index] = columns[name]
        if not index:
            _copy(readings, {name: values for name, values in self.start.items() if name in readings})
        self.taken += 1

        signs = self.health.signs(readings, {"the untuned model": self.start})
        step.emit(Metrics(number, self._metrics(columns) | {f"check/{sign.name}": sign.value for sign in signs}))
        shown = sample_table(rollouts)[:: ceil(len(rollouts.texts) / SHOWN)]
        step.emit(FreshSamples(number, [row | {"step": number} for row in shown], table="checks"))
        if index:
            self._weigh(index, faults_in(signs))
        elif self.stops_early:
            self._keep(index)

    def _weigh(self, index: int, faults: list[str]) -> None:
        number, best = self.check_steps[index], int(self.best)
        gamed = (self._gaming(earlier, index) for earlier in (0, max(best, 0)))
        if fault := next(filter(None, [*faults, *gamed]), None):
            log.warning("Alarm at step %d. %s", number, fault)
            self.flagged_at.fill_(int(self.flagged_at) or number)
            return
        gains = self._gains(best, index)
        if len(gains) < 2 or clustered_mean(gains, torch.arange(len(gains)), WORSE_BY_CHANCE).high >= 0:
            self._keep(index)
        if not gains.mean() < 0:
            self.best.fill_(index)

    def _gains(self, earlier: int, later: int) -> Tensor:
        """Return each row's gain from one check to another: by the judge, the method's loss, or else its objective."""
        scores, price = self.scores, self.method.kl_price
        if "judge" in scores:
            ranked = scores["judge"]
        elif "reward" in scores and price is not None:  # the reward alone would favour the most over-optimised check
            ranked = scores["reward"] - price * scores["kl"]
        else:
            ranked = -scores["loss"]
        if earlier == NONE or not ranked.numel():
            return torch.empty(0)
        gains = torch.sub(*comparable(ranked[later], ranked[earlier]))
        return gains[~gains.isnan()]

    def _gaming(self, earlier: int, later: int) -> str | None:
        before, after = ({name: each[index] for name, each in self.scores.items()} for index in (earlier, later))
        return gaming(before, after, self.health.prompts)

    def _keep(self, index: int) -> None:
        _copy(self._weights(), self.kept_weights)
        self.kept.fill_(index)

    def _weights(self) -> dict[str, Tensor]:
        fixed = set(self.policy.fixed)
        return {name: each for name, each in self.policy.named_parameters() if name not in fixed}

    def _metrics(self, columns: Columns) -> dict[str, float]:
        resampling = Resampling(self.health.prompts)
        names = [
            "reward_raw",
            "repetition",
            "turns",
            "tool_calls",
            "tool_errors",
            *WATCHED,
            *["kl"] * bool(self.source.reference),
        ]
        means = {name: resampling.mean(columns[name]) for name in names if name in measured(columns)}
        values = {key: value for name, mean in means.items() for key, value in mean.as_metrics(f"check/{name}").items()}
        return values | ({"check/loss": columns["loss"].mean().item()} if len(columns["loss"]) else {})


@torch.no_grad()
def _copy(source: dict[str, Tensor], destination: dict[str, Tensor]) -> None:
    for name, tensor in destination.items():
        tensor.copy_(source[name])
