"""Warn of a warm-up that outlasts its run."""

import logging

from trimtab.config.core import Training

log = logging.getLogger(__name__)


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
