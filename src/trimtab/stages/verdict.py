"""Decide whether this run's model may become the champion, and say why."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trimtab.config.gate import Limit, Promote
from trimtab.evaluation.gate import broken_limit, is_beyond_noise
from trimtab.stages.catalog import STAGES
from trimtab.stages.contest import lead_of
from trimtab.stages.job import Job


class Champion(NamedTuple):
    number: int
    tags: Mapping[str, str]
    folder: Path | None  # None if it is this run's model


class Verdict(NamedTuple):
    passed: bool
    reasons: list[str]
    figures: dict[str, float]


def decide(job: Job, champion: Champion | None) -> Verdict:
    gate = job.config.promote
    assert gate
    faults = [f"An alarm stands. {reason}" for reason in job.inputs["evaluate"].manifest.reasons]
    faults += _broken_limits(job, gate)
    if champion and not champion.folder:
        return Verdict(not faults, faults or ["It is the champion already."], {})

    name = f"the champion, version {champion.number}" if champion else "the base model"
    if isinstance(result := lead_of(job, gate, champion.folder if champion else None), str):
        return Verdict(False, [*faults, f"It cannot be compared fairly with {name}. {result}"], {})

    measure, lead = result
    figures = lead.as_metrics("lead") | {"champion_version": champion.number if champion else 0}
    if not is_beyond_noise(lead):
        outcome = "is worse than" if lead.high < 0 else "is not beyond noise better than"
        faults.append(f"It {outcome} {name}: its lead in {measure} is {lead}.")
    passed = [f"It beats {name}: its lead in {measure} is {lead}.", "All limits hold, and no alarm stands."]
    return Verdict(not faults, faults or passed, figures)


def _broken_limits(job: Job, gate: Promote) -> list[str]:
    metrics = dict(job.inputs["evaluate"].manifest.metrics)
    for stage, artifact in job.inputs.items():
        metrics |= {f"{STAGES[stage].prefix}/{name}": v for name, v in artifact.manifest.metrics.items()}
    limits = [("kl", Limit(max=gate.max_kl)), *gate.limits.items()]
    return [fault for name, limit in limits if (fault := broken_limit(name, metrics, limit.min, limit.max))]
