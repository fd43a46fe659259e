"""Validate a config, and get the facts for its plan. torch is imported only once it is needed."""

from dataclasses import asdict
from typing import Any

from trimtab.config.schema import Config
from trimtab.data.sources import Sources
from trimtab.imports import importing
from trimtab.preflight.news import account_of_start
from trimtab.preflight.plan import DataFacts, Facts, make_plan
from trimtab.stages.catalog import stages_of
from trimtab.stages.keys import Keys
from trimtab.store.hashing import digest
from trimtab.versions import __version__


def validate(config: Config, sources: Sources, result: dict[str, Any]) -> None:
    """Fill in `result` as the checks pass, so that an error comes with all that was found before it."""
    stages = list(stages_of(config))
    Keys(config, sources)
    with importing():  # a missing file need not wait for torch
        from trimtab.preflight import checks
        from trimtab.preflight.advice import advise
        from trimtab.preflight.gate_forecast import forecast
        from trimtab.preflight.memory_estimate import Estimator
        from trimtab.preflight.memory_plan import check_memory, fit_memory
        from trimtab.stages.job import roles_of

    facts = facts_of(config, sources)
    plan, estimator = make_plan(config, facts, stages), Estimator(sources, facts)
    checks.check_models(plan.config, sources)
    if sources.start:
        result.update(start=account_of_start(config, facts, sources.start))
    if config.environment:
        result.update(tools=checks.check_environment(plan.config, sources))
    result.update(data=checks.check_data(plan.config, sources), stages=stages)
    fit_memory(plan, estimator, stages)
    result.update(check_memory(plan.config, estimator, stages), plan=plan.as_json())
    advise(plan.config, facts, result["data"])
    if config.promote:
        result.update(gate=forecast(plan.config, roles_of(plan.config, sources)))
    result.update(scorers=checks.try_scorers(plan.config, sources))


def facts_of(config: Config, sources: Sources) -> Facts:
    """Measuring takes torch and a pass over the data, so the store keeps the facts for a night with nothing new."""
    if not (store := sources.store):
        return _measured(config, sources)
    hashed = Keys(config, sources).hashed
    inputs = [*(hashed[name] for name in ("model", "start", "data", "environment")), hashed["reward"]["model"]]
    key = digest([__version__, list(DataFacts.__annotations__), inputs, config.trains_reward])[:32]
    if record := store.read(f"facts/{key}.json"):
        return Facts.from_record(record)
    store.write(f"facts/{key}.json", asdict(facts := _measured(config, sources)))
    return facts


def _measured(config: Config, sources: Sources) -> Facts:
    with importing():
        from trimtab.preflight.measuring import measure  # imports torch

    return measure(config, sources)
