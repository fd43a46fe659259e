"""Decide whether this run's model may become the champion, and say why."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.config.gate import Limit, Promote
from trimtab.config.schema import Config
from trimtab.data.split import prompt_id
from trimtab.evaluation.scores import BASE, read_scores
from trimtab.gate.candidate import Candidate, changes_since, made_with
from trimtab.gate.contest import LEAD, Challenge, UnfairContest
from trimtab.gate.criteria import ROUNDING, broken_limit
from trimtab.gate.row_contest import contest_on_rows
from trimtab.gate.sequential import Entry, Finding
from trimtab.models.lineage import tuned_by

Metrics = Mapping[str, Any]  # by the names that `promote.limits` takes

OWN_REFEREE = "The referee is the reward that it was tuned to, which it may have gamed. Set evaluate.judge."
SHARED_PROMPTS = "The gate and evaluate share prompts, which flatters a model that was picked by evaluate's scores."


class Champion(NamedTuple):
    number: int
    tags: Mapping[str, str]
    folder: Path | None  # None if it is this run's model


class Decision(NamedTuple):
    passed: bool
    reasons: list[str]
    figures: dict[str, float]


def decide(run: Candidate, champion: Champion | None) -> Decision:
    gate = run.config.promote
    assert gate
    faults = [f"An alarm stands. {reason}" for reason in run.inputs["evaluate"].manifest.reasons]
    faults += _broken_limits(gate, run.upstream_metrics)
    if champion and not champion.folder:
        return Decision(not faults, faults or ["It is the champion already."], {})

    number = champion.number if champion else 0
    rival = {f"the champion, version {number}": champion.folder} if champion and champion.folder else {}
    # New weights or a new champion draw new prompts and responses. Running the same pair again does not.
    seed = run.config.seed, run.inputs[tuned_by(run.inputs)].digest, number
    challenge = Challenge(run, gate, rival, seed)
    changes = [changes_since(champion.tags, made_with(run))] if champion else []
    try:
        findings = contest_on_rows(challenge) if challenge.referee == "rows" else {}
        findings |= challenge.run_contest()
    except UnfairContest as why:
        return Decision(
            False, [*faults, f"It cannot be compared fairly with {challenge.rivals[0]}. {why}", *changes], {}
        )

    faults += [finding.reason for finding in findings.values() if finding.passed is False]
    leads = [finding.reason for entry, finding in findings.items() if finding.passed and entry.criterion == LEAD]
    held = f"All limits{' and suites' * bool(run.config.evaluate.suites)} hold, and no alarm stands."
    reasons = [OWN_REFEREE] if _is_own_referee(challenge) else []
    reasons += [*faults, *leads] if faults else [*leads, held]
    reasons += changes + ([SHARED_PROMPTS] if _shares_prompts(challenge) else [])
    figures = _figures(findings, challenge.rivals[0]) | {"champion_version": number, "tokens": challenge.tokens}
    return Decision(not faults, reasons, figures)


def standing_faults(config: Config, metrics: Metrics) -> list[str]:
    """Return what a run's own metrics hold against it, without a contest."""
    faults = ["An alarm stands."] if metrics["alarm"] else []
    faults += _broken_limits(config.promote, metrics) if config.promote else []
    for name, suite in config.evaluate.suites.items():
        score, base = metrics.get(f"suite/{name}"), metrics.get(f"suite/{name}_base")
        if score is None or base is None:
            faults.append(f"The suite {name} gave no scores.")
            continue
        is_beyond_noise = metrics[f"suite/{name}_high"] < metrics[f"suite/{name}_base_low"]
        if is_beyond_noise if suite.max_drop is None else base - score > suite.max_drop + ROUNDING:
            faults.append(f"The suite {name} dropped against {BASE}: it scores {score:.3g} against {base:.3g}.")
    return faults


def _figures(findings: Mapping[Entry, Finding], first_rival: str) -> dict[str, float]:
    """Plain names are for the champion, or the base model if there is none. `base/` is always for the base model."""
    return {
        prefix + name: value
        for rival, prefix in ((first_rival, ""), (BASE, "base/"))
        for entry, finding in findings.items()
        if entry.model == rival
        for name, value in finding.figures.items()
    }


def _is_own_referee(challenge: Challenge) -> bool:
    config = challenge.run.config
    is_copy = challenge.referee == "judge" and config.evaluate.judge == config.reward.scorer
    # A method that learns from graded responses is measured by the reward, but not tuned to it.
    return (challenge.referee == "reward" or is_copy) and not challenge.run.whole_config.policy_data


def _shares_prompts(challenge: Challenge) -> bool:
    evaluated = {row["prompt_id"] for row in read_scores(challenge.run.inputs["evaluate"].uri)} - {prompt_id("")}
    return any(prompt_id(prompt.content) in evaluated for prompt in challenge.prompts.get(LEAD, ()))


def _broken_limits(gate: Promote, metrics: Metrics) -> list[str]:
    limits = [("kl", Limit(max=gate.max_kl)), *gate.limits.items()]
    return [fault for name, limit in limits if (fault := broken_limit(name, metrics, limit.min, limit.max))]
