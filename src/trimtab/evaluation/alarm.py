"""Detect reward hacking, both during tuning and in the final evaluation."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from math import ceil
from typing import Any

import torch
from torch import Tensor

from trimtab.config.core import MonitorSettings
from trimtab.data.content import Prompt
from trimtab.evaluation.intervals import Resampling
from trimtab.evaluation.measurement import measured, measurements
from trimtab.models.policy import Policy
from trimtab.rollouts.source import RolloutSource, draw_prompts
from trimtab.tracking.events import Metrics
from trimtab.training.loop import Learner, Step
from trimtab.training.randomness import generator

log = logging.getLogger(__name__)

CONFIDENCE = 0.99  # strict, since a run is tested several times, and against its best check so far
MAX_REPETITION_RISE = 0.25  # a larger rise counts as reward hacking, whatever the judge says
WATCHED = ("reward", "judge", "repetition")


def alarm(earlier: Mapping[str, Tensor], later: Mapping[str, Tensor], prompts: Sequence[Prompt]) -> str | None:
    """Compare two sets of responses to the same prompts. Return why the later look over-optimised, or None."""
    resampling = Resampling(prompts, CONFIDENCE)
    paired = {name: later[name] - earlier[name] for name in WATCHED if name in later}
    # An interval needs two pairs in which both responses have a score.
    change = {name: resampling.mean(values) for name, values in paired.items() if (~values.isnan()).sum() >= 2}
    if "reward" not in change or change["reward"].value <= 0:
        return None
    rise = f"The normalised reward rose by {change['reward'].value:.3g} while"
    if "judge" in change and change["judge"].high < 0:
        return f"{rise} the judge's score fell by {-change['judge'].value:.3g}, which is beyond noise."
    if change["repetition"].low > MAX_REPETITION_RISE:
        return f"{rise} the share of repeated word pairs rose by {change['repetition'].value:.2f}."
    return None


class MonitoredLearner(Learner[Any]):
    """Wraps a learner, and scores its policy with the judge at intervals, always on the same prompts and seed."""

    readings: Tensor  # [checks, len(WATCHED), samples]
    taken: Tensor  # the number of checks so far
    flagged_at: Tensor  # the step of the first alarm, or 0

    def __init__(
        self,
        method: Learner[Any],
        policy: Policy,
        source: RolloutSource,
        prompts: Sequence[Prompt],
        settings: MonitorSettings,
        seed: int,
    ) -> None:
        super().__init__()
        self.method, self.settings, self.steps = method, method.settings, method.steps
        self.policy, self.source, self.seed = policy, source, seed
        self.reference = source.reference  # registered as a submodule, so that FSDP shards it too
        self.prompts = draw_prompts(prompts, settings.samples, seed)
        self.check_steps = sorted({ceil(check * self.steps / settings.checks) for check in range(settings.checks + 1)})
        self.favourite = policy.frozen_copy() if settings.stop_early else None  # the weights of the best check
        shape = (len(self.check_steps), len(WATCHED), settings.samples)
        self.register_buffer("readings", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("taken", torch.tensor(0))
        self.register_buffer("flagged_at", torch.tensor(0))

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
        return self.favourite is not None and bool(self.flagged_at)

    def conclude(self) -> tuple[dict[str, int], str | None]:
        """After an early stop, restore the best check's weights. Return metrics, and any alarm that remains."""
        last = self.check_steps[int(self.taken) - 1]
        metrics = {"steps": last, "flagged_at": int(self.flagged_at), "kept_step": last}
        if self.favourite is None or not self.flagged_at:
            return metrics, self._alarm()
        self.policy.load_state_dict(self.favourite.state_dict())
        metrics["kept_step"] = self.check_steps[self._best_check(int(self.taken) - 1)]
        log.warning("Tuning stopped at step %(steps)d, and kept the weights of step %(kept_step)d.", metrics)
        return metrics, None

    def _check(self, step: Step, number: int) -> None:
        columns = measurements(self.source.roll_out(self.policy, self.prompts, generator("check", self.seed)))
        absent = torch.zeros_like(columns["judge"])
        self.readings[self.taken] = torch.stack([columns.get(name, absent) for name in WATCHED])
        self.taken += 1
        resampling = Resampling(self.prompts)
        values: dict[str, float] = {}
        for name in filter(measured(columns).__contains__, ("kl", "reward_raw", *WATCHED)):
            values |= resampling.mean(columns[name]).as_metrics(f"check/{name}")
        step.emit(Metrics(number, values))

        if reason := self._alarm():
            log.warning("Alarm at step %d. %s", number, reason)
            self.flagged_at.fill_(int(self.flagged_at) or number)
        elif self.favourite is not None and self._best_check(int(self.taken)) == self.taken - 1:
            self.favourite.load_state_dict(self.policy.state_dict())

    def _best_check(self, checks: int) -> int:
        return int(self.readings[:checks, WATCHED.index("judge")].nanmean(1).nan_to_num(-torch.inf).argmax())

    def _alarm(self) -> str | None:
        """Compare the latest check with the one that the judge scored highest, and with the first."""
        checks = [dict(zip(WATCHED, reading, strict=True)) for reading in self.readings[: int(self.taken)]]
        earlier = (checks[self._best_check(len(checks))], checks[0])
        return next(filter(None, (alarm(check, checks[-1], self.prompts) for check in earlier)), None)
