"""The training loop of every method. It handles the optimiser, gradient accumulation, checkpoints and metrics."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from trimtab.config.core import Training
from trimtab.data.batching import Batch, weighted_mean
from trimtab.distributed import ranks
from trimtab.distributed.sharding import local_tensor
from trimtab.errors import Stopped, TrimtabError
from trimtab.models.network import Network
from trimtab.signals import deferring_signals, stop_requested
from trimtab.tracking.events import Metrics, StepDone, Subscriber
from trimtab.training.checkpoints import Checkpoints, needed_parts, read_state, write_state
from trimtab.training.optimizer import make_optimizer, rate_factor, update, warn_of_long_warmup
from trimtab.training.randomness import generator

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
        """Record metrics. A metric that is logged several times in one step is averaged."""
        for name, value in values.items():
            self.logged[name].append(float(value))


class Gains(NamedTuple):
    rows: Tensor  # how much better than its start the model does on each row
    scores: Tensor  # how well it does on each, on a scale that other runs share
    moved: float  # how far their log-probabilities have moved, in nats


class Learner(nn.Module, Generic[B]):
    """A training algorithm: its batches and its loss. Keep all state in parameters and buffers, so it is saved."""

    settings: Training
    steps: int
    preparations = 0  # the parts of the work that comes before the first step; a checkpoint may follow each
    passes = 1.0  # over the data
    check_rows: Sequence[Any] = ()  # set aside from its training rows
    kl_price: float | None = None  # if it maximises a reward, what one nat of KL costs it

    def prepare(self, part: int) -> None:
        """Do one part of that work."""

    def batches(self, step: Step) -> Iterator[B]:
        """Yield one batch for each optimiser update of this step. Code after a `yield` runs after that update."""
        raise NotImplementedError

    def loss(self, batch: B) -> dict[str, Tensor]:
        """Return named terms, each of the shape of `weights`. All are logged, and `loss` is minimised."""
        raise NotImplementedError

    def weights(self, batch: B) -> Tensor:
        """Return the weight of each term of `loss`. By default there is one term a row, and all weigh the same."""
        return torch.ones(len(batch.lengths()))

    def means(self, batch: B) -> dict[str, Tensor]:
        """Return the weighted mean of each of the loss's terms."""
        weights = self.weights(batch)
        return {name: weighted_mean(terms, weights.to(terms)) for name, terms in self.loss(batch).items()}

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters())}]

    def check_losses(self) -> Tensor:
        """Return the loss on each of `check_rows`."""
        return torch.empty(0)

    def is_done(self) -> bool:
        """Return True to stop training early."""
        return False

    def finish(self, step: int) -> dict[str, float]:
        """Do any work that follows the last step, and return metrics for the stage."""
        return {}

    def held_out_metrics(self, rows: Sequence[int]) -> dict[str, float]:
        """After `finish`, return its metrics for some of the held-out rows alone."""
        return {}

    def held_out_gains(self) -> Gains | None:
        """After `finish`, return how the model has improved on held-out rows, if it learns from rows."""
        return None

    def networks(self) -> list[Network]:
        return [module for module in self.modules() if isinstance(module, Network)]

    def checkpointed(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint holds: all parameters and buffers but the permanently frozen."""
        fixed = {id(network.get_parameter(name)) for network in self.networks() for name in network.fixed}
        tensors = (*self.named_parameters(), *self.named_buffers())
        return {name: tensor for name, tensor in tensors if id(tensor) not in fixed}


def train(learner: Learner[Any], seed: int, emit: Subscriber, checkpoints: Checkpoints | None = None) -> int:
    """Train to the last step. Return the step that training resumed from, or 0 for a fresh start."""
    settings = learner.settings
    warn_of_long_warmup(settings, learner.steps)
    for network in learner.networks():
        network.shard()
        network.dither()  # else bf16 would round small updates away
    optimizer = make_optimizer(learner.parameter_groups(), settings)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    resumed_from = -learner.preparations  # they are numbered up to 0
    if checkpoints and (latest := checkpoints.latest(partial(needed_parts, learner.checkpointed()))):
        resumed_from, folder = latest
        read_state(folder, learner.checkpointed(), optimizer)

    saved_at = time.monotonic()
    with deferring_signals() if checkpoints else nullcontext():
        for number in range(resumed_from + 1, learner.steps + 1):
            if learner.is_done():
                break
            if number <= 0:
                learner.prepare(number + learner.preparations - 1)
            else:
                for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                    group["lr"] = peak * rate_factor(settings, number, learner.steps)
                _take_step(learner, optimizer, Step(number, seed, emit))

            by_steps = number > 0 and settings.checkpoint_every and number % settings.checkpoint_every == 0
            due = number < learner.steps and (by_steps or time.monotonic() - saved_at > CHECKPOINT_SECONDS)
            # If any rank is due or was told to stop, all are.
            due, stopping = map(any, zip(*ranks.all_gather((due, stop_requested.is_set())), strict=True))
            if checkpoints and (due or stopping):
                checkpoints.save(number, lambda folder: write_state(folder, learner.checkpointed(), optimizer))
                saved_at = time.monotonic()
            if checkpoints and stopping:
                checkpoints.wait()
                raise Stopped(f"Stopped after step {max(0, number)}. Run the same command to go on from there.")
    finite = all(local_tensor(each).isfinite().all() for each in learner.parameters() if each.requires_grad)
    if not all(ranks.all_gather(finite)):
        raise TrimtabError("Training ended with weights that are not finite. Lower learning_rate.")
    return max(0, resumed_from)


def accumulate(learner: Learner[B], batch: B) -> dict[str, float]:
    """Accumulate this rank's share of the gradient over micro-batches. Return the means over the global batch."""
    means: dict[str, Tensor] = {}
    total = float(learner.weights(batch).sum())
    sizes = network.sizes(batch) if (network := next(iter(learner.networks()), None)) else batch.lengths()
    for micro_batch in ranks.micro_batches(sizes, learner.settings.tokens_a_pass):
        part = batch.take(micro_batch.rows)
        share = micro_batch.is_real * float(learner.weights(part).sum()) / total
        terms = learner.means(part)
        (terms["loss"] * share * ranks.world_size).backward()  # gradients are then averaged over the ranks
        means = {name: means.get(name, 0) + term.detach() * share for name, term in terms.items()}
    shares = ranks.all_gather({name: float(mean) for name, mean in means.items()})
    return {name: sum(share[name] for share in shares) for name in means}


def _take_step(learner: Learner[Any], optimizer: torch.optim.Optimizer, step: Step) -> None:
    started = time.monotonic()
    for batch in learner.batches(step):
        step.log(**accumulate(learner, batch))
        step.log(grad_norm=update(optimizer, learner.settings, step.number))
    step.log(learning_rate=optimizer.param_groups[0]["lr"], step_seconds=time.monotonic() - started)
    step.emit(Metrics(step.number, {name: fmean(values) for name, values in step.logged.items()}))
    step.emit(StepDone(step.number, learner.steps))
