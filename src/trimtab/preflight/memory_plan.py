"""Compare each stage's estimated memory with what it will have, and find settings with which it would fit."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from trimtab.config.changing import value_at, with_settings
from trimtab.config.core import Generation
from trimtab.config.platform import Platform
from trimtab.config.schema import Config
from trimtab.config.sizing import Choice
from trimtab.preflight.memory_estimate import Estimator, hardware_of
from trimtab.preflight.plan import Plan
from trimtab.stages.catalog import SECTIONS, gpus_of
from trimtab.stages.keys import MEMORY_ONLY

log = logging.getLogger(__name__)

Settings = dict[str, Any]  # values by dotted path, as `--set` takes them

GPU_MEMORY = "80Gi"
HEADROOM = 0.9  # the plan fills no more of the memory than this if it can help it, since the estimate is only that
MANY_ROWS = 4096  # below this, the rows themselves take no memory to speak of
_COUNTS = {
    "label": ("label.comparisons", "label.samples"),
    "normalize": ("normalize.samples",),
    "evaluate": ("evaluate.samples",),
    "promote": ("promote.samples", "promote.max_samples"),
}


def fit_memory(plan: Plan, estimator: Estimator, stages: Iterable[str]) -> None:
    """Add to the plan the memory settings that these stages need, of those that the user left open."""
    given = plan.config
    for stage in stages:
        peak, available = partial(_peak_with, estimator, plan.config, stage), _available(given, stage)
        if not available or peak({}) <= HEADROOM * available:
            continue
        remedies = [each for each in _remedies(given, stage) if all(_is_open(given, path) for path in each)]
        settings = _settings_that_fit(peak, HEADROOM * available, remedies) or _settings_that_fit(
            peak, available, remedies
        )
        why = f"{stage} would need {_gigabytes(peak({}))} GB of {_gigabytes(available)} GB without it"
        plan.adopt({path: Choice(value, why) for path, value in (settings or {}).items()})


def check_memory(config: Config, estimator: Estimator, stages: Iterable[str]) -> dict[str, Any]:
    """Return `validate`'s results about memory, and warn of each stage that will not fit."""
    needed, shortfalls = {}, {}
    for stage in stages:
        peak, available = partial(_peak_with, estimator, config, stage), _available(config, stage)
        needed[stage] = _gigabytes(peak({}))
        if available and peak({}) > available:
            settings = _settings_that_fit(peak, available, _remedies(config, stage))
            available_gb, memory_gb = _gigabytes(available), _gigabytes(peak(settings)) if settings else None
            shortfalls[stage] = {"available_gb": available_gb, "settings": settings, "memory_gb": memory_gb}
            where = "each GPU" if hardware_of(config, stage).gpu else "its host"
            _warn(stage, needed[stage], where, available_gb, settings, memory_gb)
        _check_host(config, stage, estimator.host_peak(config, stage))
    return {"memory_gb": needed, "does_not_fit": shortfalls}


def _check_host(config: Config, stage: str, peak: float) -> None:
    if config.platform and (limit := _pod_memory(config.platform, stage)) and peak > _bytes(limit):
        log.warning(
            "%s needs about %s GB of its host to load and publish a sharded model, but its pod has %s. "
            "Raise platform.stages.%s.memory.",
            *(stage, _gigabytes(peak), limit, stage),
        )


def _is_open(config: Config, path: str) -> bool:
    """Return whether the plan may set this: it changes no result, and the user has not set it."""
    section, _, name = path.partition(".")
    return name in MEMORY_ONLY.get(section, ()) and value_at(config, path) is None


def _available(config: Config, stage: str) -> float | None:
    """Return the bytes that one of the stage's processes can have. A pod without a limit has no known size."""
    has_gpu = hardware_of(config, stage).gpu
    if not (platform := config.platform):
        ram = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return torch.cuda.get_device_properties().total_memory if has_gpu else ram
    own = platform.stages.get(stage, platform)
    quantity = own.gpu_memory or platform.gpu_memory or GPU_MEMORY if has_gpu else _pod_memory(platform, stage)
    return _bytes(quantity) if quantity else None


def _pod_memory(platform: Platform, stage: str) -> str | None:
    return platform.stages.get(stage, platform).memory or platform.memory


def _remedies(config: Config, stage: str) -> Iterator[Settings]:
    """Yield changes that may save memory, from the least costly to the most."""
    section = SECTIONS.get(stage)
    yield from ({key: MANY_ROWS} for key in ([f"{section}.batch_size"] if section else _COUNTS.get(stage, ())))
    if section:
        yield from ({f"{section}.micro_batch_tokens": 1024}, {f"{section}.gradient_checkpointing": True})
    yield from ({"generation.batch_size": rows} for rows in (64, 32, 16))
    if section:
        yield from ({f"{section}.fsdp": True}, {f"{section}.lora_rank": 16}, {f"{section}.micro_batch_tokens": 256})
    if section and not getattr(config, section).fsdp and config.generation.engine == Generation.engine:
        yield {f"{section}.quantize": "4bit", f"{section}.lora_rank": getattr(config, section).lora_rank or 16}
    yield from ({"generation.batch_size": rows} for rows in (8, 4, 2, 1))
    if section and config.platform and gpus_of(stage, config.platform):
        yield from ({f"{section}.fsdp": True} | more for more in _more_gpus(config.platform, stage))


def _more_gpus(platform: Platform, stage: str) -> Iterator[Settings]:
    own = platform.stages.get(stage)
    gpus, nodes = (
        f"platform.stages.{stage}.{key}" if own and getattr(own, key) else f"platform.{key}"
        for key in ("gpus", "nodes")
    )
    yield from ({gpus: count} for count in (2, 4, 8))
    yield from ({nodes: count} for count in (2, 4, 8, 16))


def _settings_that_fit(
    peak: Callable[[Settings], float], available: float, remedies: Iterable[Settings]
) -> Settings | None:
    """Apply remedies until the stage fits, and then take back each that it can do without."""
    settings: Settings = {}
    for remedy in remedies:
        if peak(settings | remedy) < peak(settings):
            settings |= remedy
        if peak(settings) <= available:
            break
    else:
        return None
    for path in reversed(list(settings)):
        if peak(fewer := {other: value for other, value in settings.items() if other != path}) <= available:
            settings = fewer
    return settings


def _peak_with(estimator: Estimator, config: Config, stage: str, settings: Settings) -> float:
    return estimator.peak(with_settings(config, settings), stage)


def _warn(
    stage: str, needed_gb: float, where: str, available_gb: float, settings: Settings | None, memory_gb: float | None
) -> None:
    remedy = "No setting makes it fit. Use more memory, or a smaller model."
    if settings:
        flags = " ".join(f"--set {path}={json.dumps(value)}" for path, value in settings.items())
        remedy = f"It would need {memory_gb} GB with {flags}"
    log.warning("%s needs about %s GB, but %s has %s GB. %s", stage, needed_gb, where, available_gb, remedy)


def _bytes(quantity: str) -> float:
    """Read a Kubernetes quantity, such as 80Gi."""
    number, unit = re.split(r"(?<=\d)(?=[a-zA-Z]|$)", quantity, maxsplit=1)
    power = {"m": -1, "": 0, "k": 1, "K": 1, "M": 2, "G": 3, "T": 4}[unit[:1]]
    return float(number) * (1024 if unit.endswith("i") else 1000) ** power


def _gigabytes(count: float) -> float:
    return round(count / 1e9, 1)
