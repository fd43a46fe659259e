"""The one training loop. It owns the optimiser, the schedule, accumulation, checkpoints and events."""

import math
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from trimtab.errors import STOP_SIGNALS, Stopped, TrimtabError
from trimtab.models.batching import Batch
from trimtab.training.checkpoints import Checkpoints, read_state, write_state
from trimtab.training.events import Metrics, StepDone, Subscriber
from trimtab.training.randomness import generator
from trimtab.training.settings import Training

CHECKPOINT_SECONDS = 900

B = TypeVar("B", bound=Batch)


@dataclass
class Step:
    number: int  # counted from 1
    seed: int
    emit: Subscriber
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self.rng = generator("step", self.seed, self.number)

    def log(self, **values: float | Tensor) -> None:
        """A name logged more than once in a step is averaged."""
        for name, value in values.items():
            self.logged[name].append(float(value))


class Method(nn.Module, Generic[B]):
    """What to learn from, and the loss. Its parameters and buffers are all that a checkpoint restores."""

    settings: Training
    steps: int

    def batches(self, step: Step) -> Iterator[B]:
        """One batch for each optimiser update of this step. Code after a `yield` runs after its update."""
        raise NotImplementedError

    def loss(self, batch: B) -> dict[str, Tensor]:
        """Means over the batch. The one named `loss` is minimised, and all are logged."""
        raise NotImplementedError

    def count(self, batch: B) -> int:
        """How many terms those means have, so that a split batch gives the same gradient."""
        return len(batch.lengths())

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]

    def is_done(self) -> bool:
        """True ends training before the last step."""
        return False


def train(method: Method[Any], seed: int, emit: Subscriber, checkpoints: Checkpoints | None = None) -> int:
    """Train to the last step. Returns the step that it resumed from: 0 for a fresh start."""
    settings = method.settings
    optimizer = make_optimizer(method.parameter_groups(), settings)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    resumed_from = 0
    if checkpoints and (latest := checkpoints.latest()):
        resumed_from, folder = latest
        read_state(folder, method, optimizer)

    saved_at = time.monotonic()
    with _noting_signals(enabled=checkpoints is not None) as told_to_stop:
        for number in range(resumed_from + 1, method.steps + 1):
            if method.is_done():
                break
            started, step = time.monotonic(), Step(number, seed, emit)
            for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak * rate_factor(settings, number, method.steps)
            for batch in method.batches(step):
                step.log(**accumulate(method, batch))
                step.log(grad_norm=_update(optimizer, settings, number))
            step.log(learning_rate=optimizer.param_groups[0]["lr"], step_seconds=time.monotonic() - started)
            emit(Metrics(number, {name: fmean(values) for name, values in step.logged.items()}))
            emit(StepDone(number, method.steps))

            stopping = told_to_stop.is_set()
            by_steps = settings.checkpoint_every and number % settings.checkpoint_every == 0
            due = number < method.steps and (by_steps or time.monotonic() - saved_at > CHECKPOINT_SECONDS)
            if checkpoints and (due or stopping):
                checkpoints.save(number, lambda folder: write_state(folder, method, optimizer))
                saved_at = time.monotonic()
            if checkpoints and stopping:
                checkpoints.wait()
                raise Stopped(f"Stopped after step {number}. Run the same command to go on from there.")
    if not all(parameter.isfinite().all() for parameter in method.parameters()):
        raise TrimtabError("Training ended with weights that are not finite. Lower learning_rate.")
    return resumed_from


def accumulate(method: Method[B], batch: B) -> dict[str, Tensor]:
    """Add the batch's gradient, one micro-batch at a time. Returns the means over the whole batch."""
    means: dict[str, Tensor] = {}
    for part in batch.split(method.settings.micro_batch_tokens):
        share = method.count(part) / method.count(batch)
        terms = method.loss(part)
        (terms["loss"] * share).backward()
        means = {name: means.get(name, 0) + term.detach() * share for name, term in terms.items()}
    return means


def make_optimizer(groups: list[dict[str, Any]], settings: Training) -> torch.optim.Optimizer:
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[settings.optimizer]
    return kind(groups, lr=settings.learning_rate, weight_decay=settings.weight_decay, fused=True)


def rate_factor(settings: Training, step: int, steps: int) -> float:
    """The share of the peak rate at a step counted from 1. It is never zero, so every step learns."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    falling = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return falling[settings.schedule]


def _update(optimizer: torch.optim.Optimizer, settings: Training, step: int) -> Tensor:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norm = nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm or math.inf)
    if not norm.isfinite():
        raise TrimtabError(f"The gradient at step {step} is not finite. Lower learning_rate, or set precision: fp32.")
    optimizer.step()
    optimizer.zero_grad()
    return norm


@contextmanager
def _noting_signals(enabled: bool) -> Iterator[threading.Event]:
    """Hold SIGTERM and Ctrl-C back until the end of the step, where the state is whole."""
    received = threading.Event()
    if not enabled:
        yield received
        return
    previous = {kind: signal.signal(kind, lambda *_: received.set()) for kind in STOP_SIGNALS}
    try:
        yield received
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)
    if received.is_set():
        raise Stopped("Stopped at the end of training. Run the same command to go on.")
