"""What `trimtab validate` does."""

from typing import Any

from trimtab.config.schema import Config
from trimtab.data.sources import Sources
from trimtab.imports import importing
from trimtab.preflight.facts import facts_of
from trimtab.preflight.plan import make_plan
from trimtab.stages.catalog import stages_of
from trimtab.stages.keys import Keys


def validate(config: Config, sources: Sources, result: dict[str, Any]) -> None:
    """Fill in `result` as the checks pass, so that an error comes with all that was found before it."""
    stages = list(stages_of(config))
    Keys(config, sources)
    with importing():  # a missing file need not wait for torch
        from trimtab.preflight import checks
        from trimtab.preflight.memory_estimate import Estimator
        from trimtab.preflight.memory_plan import check_memory, fit_memory

    facts = facts_of(config, sources)
    plan, estimator = make_plan(config, facts, stages), Estimator(sources, facts)
    checks.check_models(plan.config, sources)
    result.update(data=checks.check_data(plan.config, sources), stages=stages)
    fit_memory(plan, estimator, stages)
    result.update(check_memory(plan.config, estimator, stages), plan=plan.as_json())
    checks.advise(plan.config, sources, result["data"])
    result.update(scorers=checks.check_scorers(plan.config, sources))
