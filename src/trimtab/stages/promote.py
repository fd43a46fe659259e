"""Register the policy, and make it the champion if it passes the gate."""

import shutil
from pathlib import Path
from typing import Any

from trimtab.config.schema import Limit, Promote
from trimtab.data.content import Prompt
from trimtab.data.split import prompt_id
from trimtab.errors import TransientError
from trimtab.evaluation.gate import broken_limit, is_beyond_noise, lead_in_distance, lead_in_score
from trimtab.evaluation.intervals import Estimate
from trimtab.methods.rollouts import draw_prompts, rewards_of
from trimtab.methods.target import Target
from trimtab.models.policy import Policy
from trimtab.sampling.sampler import sample
from trimtab.scorers.scoring import score
from trimtab.serving import package
from trimtab.stages.catalog import STAGES
from trimtab.stages.job import Job, Results
from trimtab.stages.origin import Origin
from trimtab.tracking.registry import Registry, Version
from trimtab.tracking.server import explained
from trimtab.training.randomness import generator

Verdict = dict[str, Any]  # `promoted`, `reasons` and `figures`


def run(job: Job) -> Results:
    config, tuned = job.config, job.inputs["tune-policy"]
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
    tags |= {"trimtab.method": job.config.policy.method, "trimtab.base_model": job.config.model}
    if normalize := job.inputs.get("normalize"):
        tags |= {f"trimtab.{name}": repr(normalize.manifest.metrics[name]) for name in ("gain", "bias")}
    model = job.sources.scratch / "model"
    package(job.input("tune-policy"), model)
    try:
        with explained(registry.uri):
            return registry.register(model, job.open_run(), job.inputs["tune-policy"].digest, tags)
    finally:
        shutil.rmtree(model)


def _decide(job: Job, gate: Promote, registry: Registry, version: Version, champion: Version | None) -> Verdict:
    faults = [f"An alarm stands. {reason}" for reason in job.inputs["evaluate"].manifest.reasons]
    faults += _broken_limits(job, gate)
    if version.was_rolled_back:
        faults.append("This version was rolled back once. To restore it, move the alias by hand.")
    if version == champion:
        return {"promoted": not faults, "reasons": faults or ["It is the champion already."], "figures": {}}

    challenger = job.input("tune-policy")
    rival = registry.download(champion.number, job.sources.scratch / "champion") if champion else None
    name = f"the champion, version {champion.number}" if champion else "the base model"
    if not (prompts := _unseen_prompts(job, gate, [challenger, rival])):
        faults.append(
            f"No prompt is new to both this model and {name}, so they cannot be compared fairly. "
            "Add prompts, or set promote.allow_seen_prompts."
        )
        return {"promoted": False, "reasons": faults, "figures": {}}

    policies = job.load_policy(challenger), job.load_policy(rival) if rival else job.base_policy()
    measure, lead = _lead(job, policies, prompts)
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


def _unseen_prompts(job: Job, gate: Promote, models: list[Path | None]) -> list[Prompt]:
    origins = [Origin.read(folder) for folder in models if folder and not gate.allow_seen_prompts]
    seen = {identity for origin in origins if origin for identity in origin.trained_prompts}
    # An empty prompt holds nothing to memorise.
    unseen = [p for p in job.prompts.evaluation if not p.content or prompt_id(p.content) not in seen]
    return draw_prompts(unseen, gate.samples, job.config.seed) if unseen else []


def _lead(job: Job, policies: tuple[Policy, Policy], prompts: list[Prompt]) -> tuple[str, Estimate]:
    """Both models are sampled now, with the same random numbers, and measured by the same scorer."""
    config = job.config
    ours, theirs = (
        sample(
            policy,
            [policy.codec.prompt(prompt.content, config.data.max_length) for prompt in prompts],
            generator("promote", config.seed),
        )
        for policy in policies
    )
    if (constraints := config.policy.named_constraints()) and not job.reward:
        target = Target(job.scorers.constraints(constraints))
        lead = lead_in_distance(target.features(ours), target.features(theirs), target.moments, prompts)
        return "closeness to the constraints' targets", lead
    if config.evaluate.judge:
        judge = job.scorers.load(config.evaluate.judge)
        return "the judge's score", lead_in_score(score(judge, ours), score(judge, theirs), prompts)
    assert job.reward
    earned, theirs_earned = (rewards_of(job.reward, samples, config.generation) for samples in (ours, theirs))
    return "reward", lead_in_score(earned, theirs_earned, prompts)
