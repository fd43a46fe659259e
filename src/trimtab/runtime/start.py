"""The cheap first step: pin the inputs, open the MLflow run, and find out whether anything is new."""

import logging
import time

from trimtab.data.sources import temporary_sources
from trimtab.errors import InputError, TrimtabError
from trimtab.imports import importing
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.mirror import announce
from trimtab.runtime.reuse import accuracy_fault, record_result, reusable
from trimtab.runtime.warnings import collecting_warnings
from trimtab.scorers.remote import require_keys
from trimtab.stages.catalog import STAGES, stages_of
from trimtab.stages.keys import Keys
from trimtab.store.artifacts import Artifact, Manifest

log = logging.getLogger(__name__)


def start(execution: Execution, until: str) -> bool:
    """True if a stage has work to do."""
    config = execution.config
    try:
        with importing():  # MLflow, and what its kind of server needs
            run = announce(execution)
        execution.write("mlflow", {"run_id": run.id})
    except TrimtabError as fault:
        if config.promote and isinstance(fault, InputError):
            raise  # here, before training a model that could not be registered
        log.warning("The run goes on without MLflow, which will be told later. %s", fault)
    else:
        if config.promote and not execution.is_local:
            run.require_shared_artifacts()  # here, before any training

    plan = planned(execution, until)
    found: dict[str, Artifact] = {}
    for name, upstream in plan["stages"].items():
        started, inputs = time.monotonic(), {stage: found[stage] for stage in upstream}
        artifact = reusable(execution, name, plan["keys"][name], inputs)
        if not artifact:
            _preflight(execution, plan, first=name)
            return True
        found[name] = artifact
        record_result(execution, artifact, cached=True, seconds=time.monotonic() - started)
        if too_low := accuracy_fault(config, artifact):
            raise too_low  # here, so that no GPU is woken to say so
    return False


def planned(execution: Execution, until: str = "") -> Record:
    """Globs, hub ids and aliases are resolved here, once, so that every stage sees the same inputs."""
    if plan := execution.read("plan"):
        return plan
    config = execution.config
    with temporary_sources(config.tracking_uri, config.allow_pickle) as sources:
        sources.store = execution.store
        keys = Keys(config, sources)
    stages = stages_of(config, until)
    drafts: dict[str, Manifest] = {}
    for name, upstream in stages.items():
        inputs = {stage: drafts[stage] for stage in upstream}
        if name in execution.begun.get("force", ()):
            execution.store.force(keys.unforced(STAGES[name], inputs).key, salt=execution.name)
        drafts[name] = keys.manifest(STAGES[name], inputs)
    plan = {"pins": sources.pins, "stages": stages, "keys": {name: made.key for name, made in drafts.items()}}
    execution.write("plan", plan)
    return plan


def _preflight(execution: Execution, plan: Record, first: str) -> None:
    with importing():
        from trimtab.stages import preflight  # imports torch

    config = execution.config
    require_keys(config.key_variables)
    with temporary_sources(config.tracking_uri, config.allow_pickle) as sources:
        sources.pins = plan["pins"]
        preflight.check_models(config, sources)
        report = {}
        if first in ("sft", "label"):  # they come before `tokenize`, which would find bad data
            with preflight.quietly():
                report = preflight.check_data(config, sources)
        with collecting_warnings() as warnings:
            preflight.advise(config, sources, report)
    execution.write("advice", {"warnings": warnings})
