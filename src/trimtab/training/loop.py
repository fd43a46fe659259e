"""The one training loop. It owns the optimiser, accumulation, checkpoints and events."""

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
from trimtab.models import ranks
from trimtab.models.batching import Batch
from trimtab.models.network import Network
from trimtab.models.sharding import whole
from trimtab.training.checkpoints import Checkpoints, read_state, whole_state, write_state
from trimtab.training.events import Metrics, StepDone, Subscriber
from trimtab.training.optimizer import make_optimizer, rate_factor, update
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
    """What to learn from, and the loss. All its state lies in parameters and buffers."""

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
        return [{"params": list(self.parameters())}]

    def is_done(self) -> bool:
        """True ends training before the last step."""
        return False

    def networks(self) -> list[Network]:
        return [module for module in self.modules() if isinstance(module, Network)]

    def changing(self) -> dict[str, Tensor]:
        """All that a checkpoint restores."""
        fixed = {id(network.get_parameter(name)) for network in self.networks() for name in network.fixed}
        tensors = (*self.named_parameters(), *self.named_buffers())
        return {name: tensor for name, tensor in tensors if id(tensor) not in fixed}


def train(method: Method[Any], seed: int, emit: Subscriber, checkpoints: Checkpoints | None = None) -> int:
    """Train to the last step. Returns the step that it resumed from: 0 for a fresh start."""
    settings = method.settings
    for network in method.networks():
        network.shard()
    optimizer = make_optimizer(method.parameter_groups(), settings)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    resumed_from = 0
    if checkpoints and (latest := ranks.by_leader(checkpoints.latest)):
        resumed_from, folder = latest
        read_state(folder, method.changing(), optimizer)

    saved_at = time.monotonic()
    with _noting_signals(enabled=checkpoints is not None) as told_to_stop:
        for number in range(resumed_from + 1, method.steps + 1):
            if method.is_done():
                break
            for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak * rate_factor(settings, number, method.steps)
            _take_step(method, optimizer, Step(number, seed, emit))

            by_steps = settings.checkpoint_every and number % settings.checkpoint_every == 0
            due = number < method.steps and (by_steps or time.monotonic() - saved_at > CHECKPOINT_SECONDS)
            due, stopping = map(any, zip(*ranks.from_each((due, told_to_stop.is_set())), strict=True))
            if checkpoints and (due or stopping):
                _save(checkpoints, number, whole_state(method.changing(), optimizer))
                saved_at = time.monotonic()
            if checkpoints and stopping:
                ranks.by_leader(checkpoints.wait)
                raise Stopped(f"Stopped after step {number}. Run the same command to go on from there.")
    if not all(whole(parameter).isfinite().all() for parameter in method.parameters() if parameter.requires_grad):
        raise TrimtabError("Training ended with weights that are not finite. Lower learning_rate.")
    return resumed_from


def accumulate(method: Method[B], batch: B) -> dict[str, float]:
    """Add this process's part of the gradient, one micro-batch at a time. Returns the whole batch's means."""
    means: dict[str, Tensor] = {}
    for turn in ranks.turns(batch.lengths(), method.settings.micro_batch_tokens):
        part = batch.take(turn.rows)
        share = turn.counts * method.count(part) / method.count(batch)
        terms = method.loss(part)
        (terms["loss"] * share * ranks.count).backward()  # the processes' gradients are then averaged
        means = {name: means.get(name, 0) + term.detach() * share for name, term in terms.items()}
    shares = ranks.from_each({name: float(mean) for name, mean in means.items()})
    return {name: sum(share[name] for share in shares) for name in means}


def _take_step(method: Method[Any], optimizer: torch.optim.Optimizer, step: Step) -> None:
    started = time.monotonic()
    for batch in method.batches(step):
        step.log(**accumulate(method, batch))
        step.log(grad_norm=update(optimizer, method.settings, step.number))
    step.log(learning_rate=optimizer.param_groups[0]["lr"], step_seconds=time.monotonic() - started)
    step.emit(Metrics(step.number, {name: fmean(values) for name, values in step.logged.items()}))
    step.emit(StepDone(step.number, method.steps))


def _save(checkpoints: Checkpoints, step: int, state: dict[str, Tensor]) -> None:
    if ranks.is_leader():
        checkpoints.save(step, lambda folder: write_state(state, folder))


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
