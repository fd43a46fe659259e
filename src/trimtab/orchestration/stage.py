"""Run one stage: find its artifact in the store, or make it and put it there."""

import gc
import importlib
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import cast

from trimtab.config.schema import Config
from trimtab.errors import InputError
from trimtab.orchestration.execution import Execution
from trimtab.orchestration.graph import Graph
from trimtab.orchestration.mirror import final_point
from trimtab.orchestration.reuse import accuracy_fault, record_result, reusable
from trimtab.orchestration.start import planned
from trimtab.redaction import redacted
from trimtab.stages.catalog import STAGES, Keys, View
from trimtab.store.artifacts import Artifact, Manifest
from trimtab.store.checkpoints import StoredCheckpoints
from trimtab.store.sources import Sources, temporary_sources
from trimtab.tracking.history import History
from trimtab.tracking.live import following
from trimtab.training.events import Subscriber, broadcast


def run_stage(execution: Execution, name: str, upstream: Mapping[str, str], progress: Subscriber) -> Artifact:
    started, config = time.monotonic(), execution.config
    inputs = _opened(config, name, upstream)
    with temporary_sources(config.tracking_uri, config.allow_pickle) as sources:
        sources.pins = planned(execution)["pins"]
        draft = Keys(config, sources).manifest(STAGES[name], {s: made.manifest for s, made in inputs.items()})
        found = reusable(execution, name, draft.key, inputs)
        artifact = found or _make(execution, draft, inputs, sources, progress)
    gc.collect()  # in a local run, the next stage shares this process
    record_result(execution, artifact, cached=found is not None, seconds=time.monotonic() - started)
    if fault := accuracy_fault(config, artifact):
        raise fault
    return artifact


def _opened(config: Config, name: str, upstream: Mapping[str, str]) -> dict[str, Artifact]:
    needed = Graph.of(config).stages()
    if name not in needed:
        raise InputError(f"This config does not need {name}. Its stages are {', '.join(needed)}.")
    inputs = {stage: Artifact.open(upstream[stage]) for stage in needed[name] if upstream.get(stage)}
    for stage in needed[name]:
        if stage not in inputs or inputs[stage].manifest.stage != stage:
            raise InputError(f"With this config, {name} needs the `uri` of {stage} as its input of that name.")
    return inputs


def _make(
    execution: Execution, draft: Manifest, inputs: dict[str, Artifact], sources: Sources, progress: Subscriber
) -> Artifact:
    from trimtab.stages.job import Job  # imports torch

    stage, store, history = STAGES[draft.stage], execution.store, History()
    module = importlib.import_module(f"trimtab.stages.{stage.name.replace('-', '_')}")
    config = cast(Config, View(execution.config, stage.reads(execution.config)))
    folder = sources.scratch / "artifact"
    folder.mkdir()
    with (
        closing(StoredCheckpoints(store, draft.key, sources.scratch, history)) as checkpoints,
        following(history, stage.prefix, execution.open_run),
    ):
        emit = broadcast(history, progress)
        job = Job(draft.key, config, inputs, folder, store, sources, emit, checkpoints, execution.open_run)
        with _collecting_warnings() as warnings:
            metrics = module.run(job)
        history.points.append(final_point(history, metrics))
        history.save(folder)
        uris = {name: artifact.uri for name, artifact in inputs.items()}
        made = replace(draft, inputs=uris, metrics=metrics, warnings=warnings, reasons=job.reasons)
        artifact = store.publish(folder, made)
        checkpoints.clear()
    return artifact


@contextmanager
def _collecting_warnings() -> Iterator[list[str]]:
    """Those about the work, which a cached stage repeats. Those about servers pass."""
    warnings: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not record.name.startswith(("trimtab.tracking", "trimtab.store")):
                warnings.append(redacted(record.getMessage()))

    collector, logger = Collector(logging.WARNING), logging.getLogger("trimtab")
    logger.addHandler(collector)
    try:
        yield warnings
    finally:
        logger.removeHandler(collector)
