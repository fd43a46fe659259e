"""The cheap first step: pin the inputs, open the MLflow run, and find out whether anything is new."""

import logging
import time
from contextlib import suppress
from dataclasses import asdict

from trimtab.data.sources import temporary_sources
from trimtab.errors import InputError, TransientError, TrimtabError
from trimtab.imports import importing
from trimtab.preflight.news import account_of_start
from trimtab.preflight.plan import Facts, Plan, in_lines, make_plan
from trimtab.preflight.validation import facts_of
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.mirror import announce
from trimtab.runtime.reuse import accuracy_fault, record_result, release_unheard_news, reusable
from trimtab.runtime.warnings import collecting_warnings, without_warnings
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
        release_unheard_news(execution)
        if config.promote and not execution.is_local:
            run.require_shared_artifacts()  # here, before any training

    plan = planned(execution, until)
    found: dict[str, Artifact] = {}
    for name, upstream in plan["stages"].items():
        started, inputs = time.monotonic(), {stage: found[stage] for stage in upstream}
        artifact = reusable(execution, name, plan["keys"][name], inputs)
        if not artifact:
            _preflight(execution, plan, first=name)
            _tell_plan(execution)
            return True
        found[name] = artifact
        record_result(execution, artifact, cached=True, seconds=time.monotonic() - started)
        if too_low := accuracy_fault(config, artifact):
            raise too_low  # here, so that no GPU is woken to say so
    _show_plan(execution)
    return False


def planned(execution: Execution, until: str = "") -> Record:
    """Globs, hub ids, aliases and derived settings are resolved here, once, so that every stage sees the same."""
    if record := execution.read("plan"):
        return record
    config, stages = execution.unplanned, stages_of(execution.unplanned, until)
    with temporary_sources(config.tracking_uri, config.allow_pickle) as sources:
        sources.store = execution.store
        Keys(config, sources)  # it pins the inputs, so that a missing one need not wait for torch
        facts = facts_of(config, sources)
        plan = make_plan(config, facts, stages_of(config))
        keys = Keys(plan.config, sources)
    account = sources.start and account_of_start(config, facts, sources.start)
    if account and not account["new_rows"] and not execution.begun.get("force"):
        stages = {}
    drafts: dict[str, Manifest] = {}
    for name, upstream in stages.items():
        inputs = {stage: drafts[stage] for stage in upstream}
        if name in execution.begun.get("force", ()):
            execution.store.force(keys.unforced(STAGES[name], inputs).key, salt=execution.name)
        drafts[name] = keys.manifest(STAGES[name], inputs)
    record = {"pins": sources.pins, "stages": stages, "keys": {name: made.key for name, made in drafts.items()}}
    record |= {"facts": asdict(facts), "choices": plan.as_json() if stages else {}, "start": account}
    execution.write_plan(record)
    return record


def _preflight(execution: Execution, record: Record, first: str) -> None:
    """Check the config, and add memory settings to the plan. They are in no key, so they wait until there is work."""
    with importing():  # these import torch
        from trimtab.preflight import checks
        from trimtab.preflight.advice import advise
        from trimtab.preflight.memory_estimate import Estimator
        from trimtab.preflight.memory_plan import check_memory, fit_memory

    config, plan, stages = execution.config, Plan(execution.config), record["stages"]
    require_keys(config.key_variables)
    with temporary_sources(config.tracking_uri, config.allow_pickle) as sources:
        sources.pins = record["pins"]
        estimator = Estimator(sources, Facts.from_record(record["facts"]), execution.begun["processes"] or 1)
        checks.check_models(config, sources)
        checks.check_environment(config, sources)
        report = {}
        if first in ("sft", "label"):  # they come before `tokenize`, which would find bad data
            with without_warnings():  # the stage will give them
                report = checks.check_data(config, sources)
        fit_memory(plan, estimator, stages)
        with collecting_warnings() as warnings:
            check_memory(plan.config, estimator, stages)
            advise(config, estimator.facts, report)
    execution.write("advice", {"warnings": warnings})
    if plan.choices:
        execution.write_plan(record | {"choices": record["choices"] | plan.as_json()})


def _show_plan(execution: Execution) -> None:
    for line in in_lines(execution.choices):
        log.info("%s", line)


def _tell_plan(execution: Execution) -> None:
    """MLflow gets the derived settings now, so that they show while the run trains. It is told again at the end."""
    _show_plan(execution)
    if execution.read("mlflow"):
        with suppress(TransientError):
            announce(execution)
