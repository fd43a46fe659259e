"""The optimiser, the learning-rate schedule and the update step."""

import logging
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from trimtab.config.core import Training
from trimtab.distributed import ranks
from trimtab.distributed.sharding import full_tensor, is_sharded
from trimtab.errors import TrimtabError

log = logging.getLogger(__name__)


def make_optimizer(groups: list[dict[str, Any]], settings: Training) -> torch.optim.Optimizer:
    # A fused kernel cannot mix sharded and unsharded tensors, so they go in separate groups.
    split_groups = [
        group | {"params": parameters}
        for group in groups
        for sharded in (False, True)
        if (parameters := [each for each in group["params"] if each.requires_grad and is_sharded(each) == sharded])
    ]
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[settings.optimizer]
    fused = kind is not torch.optim.SGD  # SGD's fused kernel does not support sharded tensors
    return kind(split_groups, lr=settings.learning_rate, weight_decay=settings.weight_decay, fused=fused)


def rate_factor(settings: Training, step: int, steps: int) -> float:
    """Return the multiplier of the peak learning rate at a step, counted from 1. It is never zero."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    schedules = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return schedules[settings.schedule]


def update(optimizer: torch.optim.Optimizer, settings: Training, step: int) -> Tensor:
    """Apply the accumulated gradient, and return its norm before clipping."""
    groups = [group["params"] for group in optimizer.param_groups]
    # FSDP has already averaged the gradients of sharded parameters.
    ranks.average_gradients([each for group in groups for each in group if not is_sharded(each)])
    gradients = filter(None, ([each.grad for each in group if each.grad is not None] for group in groups))
    norm = torch.stack([full_tensor(get_total_norm(group)) for group in gradients]).norm()
    if not norm.isfinite():
        raise TrimtabError(f"The gradient at step {step} is not finite. Lower learning_rate, or set precision: fp32.")
    if settings.max_grad_norm and norm > settings.max_grad_norm:
        for group in groups:
            clip_grads_with_norm_(group, settings.max_grad_norm, norm)
    optimizer.step()
    optimizer.zero_grad()
    return norm


def warn_of_long_warmup(settings: Training, steps: int, name: str = "warmup_steps") -> None:
    """A default warm-up is so short that a run which it outlasts wastes no time."""
    if settings.warmup_steps > steps and settings.warmup_steps != type(settings).warmup_steps:
        log.warning(
            "%s is %d, but training takes only %d steps, so the warm-up never ends and the rate reaches just %.2g %% "
            "of learning_rate. Lower it to about %d.",
            name,
            settings.warmup_steps,
            steps,
            100 * steps / settings.warmup_steps,
            steps // 10,
        )
