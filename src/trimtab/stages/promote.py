"""Register the policy, and make it the champion if it passes the gate."""

import shutil
from typing import Any

from trimtab.config.gate import Limit, Promote
from trimtab.errors import TransientError
from trimtab.evaluation.gate import broken_limit, is_beyond_noise
from trimtab.models.policy_files import save_generation
from trimtab.serving import package
from trimtab.stages.catalog import STAGES, tuned_by
from trimtab.stages.contest import lead_of
from trimtab.stages.job import Job, Results
from trimtab.store.artifacts import OWN_MANIFEST
from trimtab.tracking.registry import POLICY, Registry, Version
from trimtab.tracking.server import explained

Verdict = dict[str, Any]  # `promoted`, `reasons` and `figures`


def run(job: Job) -> Results:
    config, tuned = job.config, job.inputs[tuned_by(job.inputs)]
    assert config.promote
    registry = Registry(config.tracking_uri, config.name)
    version = registry.holding(tuned.digest) or _register(job, registry)
    if not (verdict := version.verdict(job.key)):
        champion = registry.champion()
        verdict = _decide(job, config.promote, registry, version, champion)
        if verdict["promoted"] and version != champion:
            if registry.champion() != champion:
                raise TransientError("Another run changed the champion during the comparison. Run again.")
            registry.set_champion(version, champion)
        registry.record_verdict(version, job.key, verdict)
    job.reasons += verdict["reasons"]
    return {"promoted": verdict["promoted"], "version": int(version.number), **verdict["figures"]}


def _register(job: Job, registry: Registry) -> Version:
    tags = {f"trimtab.uri.{stage}": artifact.uri for stage, artifact in job.inputs.items()}
    tags |= {"trimtab.method": job.whole_config.method_name, "trimtab.base_model": job.config.model}
    if normalize := job.inputs.get("normalize"):
        tags |= {f"trimtab.{name}": repr(normalize.manifest.metrics[name]) for name in ("gain", "bias")}
    model = job.sources.scratch / "model"
    package(job.input(tuned_by(job.inputs)), model)
    if "tune-policy" not in job.inputs:  # it is served as it was evaluated
        save_generation(model / POLICY, job.config.generation)
        (model / POLICY / OWN_MANIFEST).unlink(missing_ok=True)  # it describes the files as they were
    try:
        with explained(registry.uri):
            return registry.register(model, job.open_run(), job.inputs[tuned_by(job.inputs)].digest, tags)
    finally:
        shutil.rmtree(model)


def _decide(job: Job, gate: Promote, registry: Registry, version: Version, champion: Version | None) -> Verdict:
    faults = [f"An alarm stands. {reason}" for reason in job.inputs["evaluate"].manifest.reasons]
    faults += _broken_limits(job, gate)
    if version.was_rolled_back:
        faults.append("This version was rolled back once. To restore it, move the alias by hand.")
    if version == champion:
        return {"promoted": not faults, "reasons": faults or ["It is the champion already."], "figures": {}}

    rival = registry.download(champion.number, job.sources.scratch / "champion") if champion else None
    name = f"the champion, version {champion.number}" if champion else "the base model"
    if isinstance(result := lead_of(job, gate, rival), str):
        faults.append(f"It cannot be compared fairly with {name}. {result}")
        return {"promoted": False, "reasons": faults, "figures": {}}

    measure, lead = result
    figures = lead.as_metrics("lead") | {"champion_version": int(champion.number) if champion else 0}
    if not is_beyond_noise(lead):
        outcome = "is worse than" if lead.high < 0 else "is not beyond noise better than"
        faults.append(f"It {outcome} {name}: its lead in {measure} is {lead}.")
    passed = [f"It beats {name}: its lead in {measure} is {lead}.", "All limits hold, and no alarm stands."]
    return {"promoted": not faults, "reasons": faults or passed, "figures": figures}


def _broken_limits(job: Job, gate: Promote) -> list[str]:
    metrics = dict(job.inputs["evaluate"].manifest.metrics)
    for stage, artifact in job.inputs.items():
        metrics |= {f"{STAGES[stage].prefix}/{name}": v for name, v in artifact.manifest.metrics.items()}
    limits = [("kl", Limit(max=gate.max_kl)), *gate.limits.items()]
    return [fault for name, limit in limits if (fault := broken_limit(name, metrics, limit.min, limit.max))]
