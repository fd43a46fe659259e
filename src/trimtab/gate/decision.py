"""Decide whether this run's model may become the champion, and say why."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.config.gate import Limit, Promote
from trimtab.config.schema import Config
from trimtab.evaluation.health import FAULTS, REMEDY, Sign, faults_in
from trimtab.evaluation.scores import BASE
from trimtab.gate.candidate import Candidate, changes_since, made_with
from trimtab.gate.contest import Challenge
from trimtab.gate.contestants import LEAD, UnfairContest
from trimtab.gate.criteria import ROUNDING, broken_limit
from trimtab.gate.held_out import held_out, seen_by
from trimtab.gate.referee import choose_referee
from trimtab.gate.sequential import Entry, Finding
from trimtab.models.lineage import tuned_by
from trimtab.registry.ledger import DID_HARM

Metrics = Mapping[str, Any]  # by the names that `promote.limits` takes

OWN_REFEREE = "The referee is the reward that it was tuned to, which it may have gamed. Set evaluate.judge."

SET_ASIDE = "Its new rows did harm, so later runs leave them out. To bring them back, delete this version in MLflow."
WAITING = "Its new rows wait, and a later run trains on them with the next ones."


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
    alarms, limits = run.inputs["evaluate"].manifest.reasons, _broken_limits(gate, run.upstream_metrics)
    if champion and not champion.folder:
        faults = [*_alarm(alarms), *limits]
        return Decision(not faults, faults or ["It is the champion already."], {})

    challenge = _challenge(run, gate, champion)
    changes = [changes_since(champion.tags, made_with(run))] if champion else []
    try:
        signs, findings = challenge.run_contest()
    except UnfairContest as why:
        unfair = f"It cannot be compared fairly with {challenge.rivals[0]}. {why}"
        return Decision(False, [*_alarm(alarms), *limits, unfair, *changes], {})

    referee, broken = challenge.referee, faults_in(signs)
    if broken:  # the gate's own checks say more than those of `evaluate`
        alarms = [alarm for alarm in alarms if not alarm.startswith((*FAULTS.values(), REMEDY))]
    faults = [*broken, *[REMEDY] * bool(broken), *_alarm(alarms), *limits]
    faults += [finding.reason for finding in findings.values() if finding.passed is False]
    doubts = [referee.doubt] if referee.doubt else []
    faults, notes = (faults, doubts) if referee.kind else (faults + doubts, [])

    leads = [finding.reason for entry, finding in findings.items() if finding.passed and entry.criterion == LEAD]
    held = f"It is healthy, all limits{' and suites' * bool(run.config.evaluate.suites)} hold, and no alarm stands."
    reasons = [OWN_REFEREE] if _is_own_referee(challenge) else []
    reasons += [*faults, *leads] if faults else [*leads, held]
    figures = _figures(findings, challenge.rivals[0]) | _health_figures(signs)
    figures |= {"champion_version": champion.number if champion else 0, "tokens": challenge.contestants.tokens}
    if start := run.sources.start:
        # If another run has been promoted meanwhile, this one may trail it through no fault of its rows.
        met_its_start = start.version in (0, champion and champion.number)
        has_fallen = met_its_start and _fell_behind(findings, challenge.rivals[0] if start.version else BASE)
        is_worse = bool(broken or alarms or has_fallen)
        figures |= {DID_HARM: is_worse, "start_version": start.version}
        notes += [SET_ASIDE if is_worse else WAITING] * bool(faults)
    return Decision(not faults, [*reasons, *notes, *changes], figures)


def _fell_behind(findings: Mapping[Entry, Finding], rival: str) -> bool:
    """Return whether it failed a criterion by being worse than the rival beyond noise, and not merely no better."""
    failed = [finding.figures for entry, finding in findings.items() if entry.model == rival and not finding.passed]
    return any(value < 0 for figures in failed for name, value in figures.items() if name.endswith("lead_high"))


def _challenge(run: Candidate, gate: Promote, champion: Champion | None) -> Challenge:
    number, tags, folder = champion or (0, {}, None)
    rows = held_out(run.roles, run.prompts, seen_by(run, folder, tags), gate.sample_limit, gate.allow_seen_prompts)
    rival = {f"the champion, version {number}": folder} if folder else {}
    # New weights or a new champion draw new prompts and responses. Running the same pair again does not.
    seed = run.config.seed, run.inputs[tuned_by(run.inputs)].digest, number
    return Challenge(run, gate, rival, rows, choose_referee(run), seed)


def _alarm(reasons: list[str]) -> list[str]:
    return [f"An alarm stands. {' '.join(reasons)}"] if reasons else []


def _health_figures(signs: list[Sign]) -> dict[str, float]:
    return {
        f"health/{sign.name}{end}": value
        for sign in signs
        for end, value in {"": sign.value, "_others": sign.others, "_passed": not sign.fault}.items()
    }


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
    is_copy = challenge.referee.kind == "judge" and config.evaluate.judge == config.reward.scorer
    # A method that learns from graded responses or a teacher is measured by the reward, but not tuned to it.
    is_tuned_to_it = not (challenge.run.whole_config.policy_data or config.policy.named_teacher())
    return (challenge.referee.kind == "reward" or is_copy) and is_tuned_to_it


def _broken_limits(gate: Promote, metrics: Metrics) -> list[str]:
    limits = [("kl", Limit(max=gate.max_kl)), *gate.limits.items()]
    if metrics.get("sft/steps") == 0:  # it passed the champion on, and so measured nothing
        limits = [(name, limit) for name, limit in limits if not name.startswith("sft/")]
    return [fault for name, limit in limits if (fault := broken_limit(name, metrics, limit.min, limit.max))]
