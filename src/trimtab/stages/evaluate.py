"""Compare the tuned policy with the base model, on prompts that tuning never saw."""

import json
import logging
from dataclasses import replace
from typing import Any

from trimtab.errors import InputError
from trimtab.evaluation.alarm import alarm
from trimtab.evaluation.intervals import Estimate, Resampling
from trimtab.evaluation.measurement import Evaluator, Measured, wins
from trimtab.methods.base import Task
from trimtab.methods.rollouts import Environment, Rollouts, draw_prompts, sample_table
from trimtab.models.policy import Policy
from trimtab.scorers.scoring import Feature
from trimtab.stages.catalog import tuned_by
from trimtab.stages.job import Job, Results
from trimtab.stages.origin import Origin
from trimtab.tracking.events import FreshSamples
from trimtab.training.randomness import generator

log = logging.getLogger(__name__)


def run(job: Job) -> Results:
    config, settings = job.config, job.config.policy
    base, policy = job.base_policy(folder=job.original_model()).freeze(), job.tuned_policy()
    reference = job.base_policy().freeze() if {"sft", "tune-policy"} <= job.inputs.keys() else base
    constraints = job.scorers.constraints(settings.named_constraints())
    judge = [Feature("judge", job.scorers.load(config.evaluate.judge))] if config.evaluate.judge else []
    evaluator = Evaluator(Environment(reference, job.reward), judge + [c.feature for c in constraints])
    prompts = draw_prompts(job.prompts.evaluation, config.evaluate.samples, config.seed)
    if not job.prompts.held_out:
        log.warning("No prompts were held out, so these figures are from fresh samples on the tuning prompts.")

    before = evaluator.measure(base, prompts, generator("evaluate base", config.seed))
    after = evaluator.measure(policy, prompts, generator("evaluate", config.seed))
    if config.evaluate.judge and config.evaluate.judge.is_log_odds:
        judge.append(Feature("judge_positive", judge[0].scorer, threshold=0))
        for measured in (before, after):
            measured.columns["judge_positive"] = (measured.columns["judge"] > 0).double()
    _keep_samples(job, before, after)

    resampling = Resampling(prompts)
    drift, results = _drift(job, base, after.rollouts, resampling), Results()
    for name, estimate in (_compared(before, after, resampling) | drift).items():
        results |= estimate.as_metrics(name)
    results |= {f"{constraint.feature.name}_target": constraint.moment for constraint in constraints}
    results |= settings.evaluate(Task(policy, prompts, job.reward, config.seed, features=judge, emit=job.emit))

    if reason := alarm(before.columns, after.columns, prompts):
        log.warning("Alarm. %s", reason)
    job.reasons += [reason] if reason else job.inputs[tuned_by(job.inputs)].manifest.reasons
    return results | {"alarm": bool(job.reasons), "held_out": job.prompts.held_out, "samples": len(prompts)}


def _compared(before: Measured, after: Measured, resampling: Resampling) -> dict[str, Estimate]:
    estimates = after.estimates(resampling)
    estimates |= {f"{name}_base": value for name, value in before.estimates(resampling).items() if name != "kl"}
    for name, score in (("win_rate", "reward"), ("judge_win_rate", "judge")):
        if score in after.columns:
            estimates[name] = resampling.share(wins(after.columns[score], before.columns[score]))
    return estimates


def _drift(job: Job, base: Policy, rollouts: Rollouts, resampling: Resampling) -> dict[str, Estimate]:
    """For a model that was tuned from a tuned model, return the KL from the first model of that line."""
    if parent := Origin.read(job.sources.model(job.config.model)):
        model = parent.original["model"]
        try:
            folder = replace(job.sources, pins={f"model {model}": parent.original["pin"]}).model(model)
            original = job.base_policy(folder=folder)
            if original.vocabulary != base.vocabulary:
                raise InputError("it has another vocabulary.")
        except InputError as error:
            log.warning("kl_original is left out, since the original base model cannot be used: %s", error)
            return {}
    elif "sft" in job.inputs:
        original = base
    else:
        return {}
    return {"kl_original": resampling.mean((rollouts.logp - original.read(rollouts).logp).sum(1))}


def _keep_samples(job: Job, before: Measured, after: Measured) -> None:
    scores = [name for name in ("reward", "judge") if name in after.columns]
    rows: list[dict[str, Any]] = sample_table(
        after.rollouts,
        **{name: after.columns[name] for name in (*scores, "kl")},
        **{f"{name}_base": before.columns[name] for name in scores},
    )
    rows = [
        {"prompt": row["prompt"], "response_base": text} | row
        for row, text in zip(rows, before.rollouts.texts, strict=True)
    ]
    job.emit(FreshSamples(0, rows))
    (job.folder / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
