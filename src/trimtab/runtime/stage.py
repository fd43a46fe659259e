"""Run one stage: find its artifact in the store, or make it and put it there."""

import gc
import importlib
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from trimtab.config.schema import Config
from trimtab.data.sources import Sources, temporary_sources
from trimtab.distributed.launch import launch, require_gpus, write_task
from trimtab.errors import InputError
from trimtab.runtime import pod_environment
from trimtab.runtime.execution import Execution
from trimtab.runtime.faults import retry_transient
from trimtab.runtime.mirror import final_point
from trimtab.runtime.nodes import lead_nodes, nodes_of
from trimtab.runtime.parameter import as_parameter
from trimtab.runtime.reuse import accuracy_fault, record_result, reusable
from trimtab.runtime.start import planned
from trimtab.runtime.warnings import collecting_warnings
from trimtab.stages.catalog import STAGES, gpus_of, stages_of
from trimtab.stages.keys import Keys, View
from trimtab.store.artifacts import Artifact, Manifest
from trimtab.tracking.events import Subscriber, broadcast
from trimtab.tracking.history import History
from trimtab.tracking.live import following

if TYPE_CHECKING:
    from trimtab.training.checkpoints import Checkpoints

ARTIFACT = "artifact"  # its folder, in the scratch space


def run_stage(execution: Execution, name: str, upstream: Mapping[str, str], progress: Subscriber) -> Artifact:
    started, config = time.monotonic(), execution.config
    with _drafted(execution, name, upstream) as (draft, inputs, sources):
        found = reusable(execution, name, draft.key, inputs)
        if not found:
            require_gpus(int(os.environ.get(pod_environment.GPUS, 0)))
            _spread(execution, draft, upstream, sources)
        artifact = found or execution.store.find(name, draft.key) or _make(execution, draft, inputs, sources, progress)
    if not found:
        gc.collect()  # in a local run, the next stage shares this process
    record_result(execution, artifact, cached=found is not None, seconds=time.monotonic() - started)
    if fault := accuracy_fault(config, artifact):
        raise fault
    return artifact


def work_on_stage(execution: Execution, name: str, upstream: Mapping[str, str], progress: Subscriber) -> None:
    """Work as one of several processes. Only rank 0 publishes the artifact, and writes to MLflow and the log."""
    from trimtab.distributed import ranks
    from trimtab.runtime.checkpoints import StoredCheckpoints

    with _drafted(execution, name, upstream) as (draft, inputs, sources):
        if ranks.is_rank_zero():
            _make(execution, draft, inputs, sources, progress)
        else:
            logging.disable(logging.WARNING)
            with closing(StoredCheckpoints(execution.store, draft.key, sources.scratch, History())) as checkpoints:
                _compute(execution, draft, inputs, sources, broadcast(), checkpoints)
            ranks.barrier()


def process_count(execution: Execution, stage: str) -> int:
    """Return how many processes work on a stage on each node."""
    if STAGES[stage].gpus != "all":
        return 1
    platform = execution.config.platform
    return execution.begun["processes"] or max(1, gpus_of(stage, platform) if platform else 0)


def _spread(execution: Execution, draft: Manifest, upstream: Mapping[str, str], sources: Sources) -> None:
    """Have other processes make the artifact, if the stage has more than one."""
    given, platform = as_parameter(execution.given.written()), execution.config.platform
    task = {"config": given, "name": execution.name, "stage": draft.stage, "upstream": upstream}
    processes = process_count(execution, draft.stage)
    if platform and not execution.is_local and nodes_of(draft.stage, platform) > 1:
        lead_nodes(execution, draft, platform, processes, task)
    elif processes > 1:
        write_task(str(sources.scratch), task)
        launch(processes, str(sources.scratch))


@contextmanager
def _drafted(
    execution: Execution, name: str, upstream: Mapping[str, str]
) -> Iterator[tuple[Manifest, dict[str, Artifact], Sources]]:
    inputs, pins = _opened(execution.config, name, upstream), planned(execution)["pins"]
    config = execution.config  # it has the plan's settings only now, in a pipeline that has no `start`
    with temporary_sources(config.tracking_uri, config.allow_pickle) as sources:
        sources.pins = pins
        manifests = {stage: made.manifest for stage, made in inputs.items()}
        yield Keys(config, sources).manifest(STAGES[name], manifests), inputs, sources


def _opened(config: Config, name: str, upstream: Mapping[str, str]) -> dict[str, Artifact]:
    needed = stages_of(config)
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
    from trimtab.distributed import ranks  # these import torch
    from trimtab.runtime.checkpoints import StoredCheckpoints

    store, history, folder = execution.store, History(), sources.scratch / ARTIFACT
    with (
        closing(StoredCheckpoints(store, draft.key, sources.scratch, history)) as checkpoints,
        following(history, STAGES[draft.stage].prefix, execution.open_run),
    ):
        made = _compute(execution, draft, inputs, sources, broadcast(history, progress), checkpoints)
        ranks.barrier()  # no other rank is still uploading a part, which would outlast `clear`
        history.points.append(final_point(history, made.metrics))
        history.save(folder)
        # It is retried here, so that an outage costs no finished work.
        artifact = retry_transient(lambda: store.publish(folder, made))
        checkpoints.clear()
    return artifact


def _compute(
    execution: Execution,
    draft: Manifest,
    inputs: dict[str, Artifact],
    sources: Sources,
    emit: Subscriber,
    checkpoints: "Checkpoints",
) -> Manifest:
    from trimtab.stages.job import Job  # imports torch

    module = importlib.import_module(f"trimtab.stages.{draft.stage.replace('-', '_')}")
    config = cast(Config, View(execution.config, STAGES[draft.stage].reads(execution.config)))
    folder = sources.scratch / ARTIFACT
    folder.mkdir()
    # Nothing that came from a model that changed meanwhile may be stored. A step's events precede its checkpoint.
    emit = broadcast(emit, lambda event: sources.require_unchanged())
    unplanned, store = execution.unplanned, execution.store
    job = Job(draft.key, config, unplanned, inputs, folder, store, sources, emit, checkpoints, execution.open_run)
    with collecting_warnings() as warnings:
        metrics = module.run(job)
    sources.require_unchanged()
    uris = {name: artifact.uri for name, artifact in inputs.items()}
    return replace(draft, inputs=uris, metrics=metrics, warnings=warnings, reasons=job.reasons)
