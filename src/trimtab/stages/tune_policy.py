"""Tune the policy by the config's method."""

import time
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import pyarrow.parquet as pq

from trimtab.data.split import prompt_id
from trimtab.data.token_tables import Records, Split
from trimtab.distributed import ranks
from trimtab.evaluation.alarm import MonitoredLearner
from trimtab.evaluation.measurement import improvement
from trimtab.methods.base import PolicyLearner, Task
from trimtab.models.policy import Policy
from trimtab.models.policy_files import save_policy
from trimtab.rollouts.source import RolloutSource, loaded
from trimtab.stages.job import Job, Results
from trimtab.training.loop import Learner, train


def run(job: Job) -> Results:
    config = job.config
    policy = job.models.policy_to_tune(config.policy, resolve_name(config.policy.policy_class))
    task = _task(job, policy)
    learner = config.policy.build(task)
    monitored = _monitored(job, learner, policy)

    started = time.monotonic()
    resumed_from = train(monitored or learner, config.seed, job.emit, job.checkpoints)
    results: Results = {"steps": learner.steps, "resumed_from": resumed_from}
    results["train_seconds"] = time.monotonic() - started

    if monitored:
        metrics, alarm = monitored.conclude()
        results |= metrics | {"alarm": alarm is not None}
        job.reasons += filter(None, [alarm])
    results |= learner.finish(results["steps"])
    if gains := learner.held_out_gains():
        rows = Split.read(job.input("tokenize"))
        results |= improvement(gains.rows, rows.validation.column("prompt_id"), gains.moved, rows.held_out)
    _publish(job, policy)
    if ranks.is_rank_zero():
        job.record_origin(_trained_prompts(task), _target(job, learner))
    return results


def _publish(job: Job, policy: Policy) -> None:
    """Save the policy in the stage's folder. Every rank must call this."""
    adapter = None
    if job.config.policy.publish == "adapter":
        from trimtab.models.adapters import Adapter

        adapter = Adapter.of(policy.lm, job.sources.as_base(job.models.name_of_start))
    else:
        policy.make_plain()
    if ranks.is_rank_zero():
        save_policy(policy, job.folder, adapter)


def _task(job: Job, policy: Policy) -> Task:
    settings = job.config.policy
    task = Task(policy, job.prompts.tuning, job.reward, job.config.seed, emit=job.emit)
    if settings.learns_from == "texts":
        table = pq.read_table(job.input("cache-rewards"), filters=[("held_out", "=", False)])
        task = replace(task, rows=Records(table.rename_columns({"opening_id": "prompt_id"}), dict))
    elif settings.learns_from != "prompts":
        rows = Split.read(job.input("tokenize"))
        task = replace(task, rows=rows.train, held_out_rows=rows.validation)
    features = [job.scorers.feature(name, spec) for name, spec in settings.named_features().items()]
    return replace(task, constraints=job.scorers.constraints(settings.named_constraints()), features=features)


def _trained_prompts(task: Task) -> list[int]:
    return task.rows.column("prompt_id") if task.rows else [prompt_id(prompt.content) for prompt in task.prompts]


def _target(job: Job, learner: PolicyLearner[Any]) -> dict[str, Any] | None:
    constraints = [spec.model_dump() | {"name": name} for name, spec in job.config.policy.named_constraints().items()]
    return (target := learner.describe_target()) and {"constraints": constraints, **target}


def _monitored(job: Job, learner: Learner[Any], policy: Policy) -> MonitoredLearner | None:
    config = job.config
    if not (config.monitor.checks and config.evaluate.judge):
        return None
    scorers = loaded(reward=job.reward, judge=job.scorers.load(config.evaluate.judge))
    source = RolloutSource(config.generation, scorers, getattr(learner, "reference", None) or policy.reference())
    return MonitoredLearner(learner, policy, source, job.prompts.tuning, config.monitor, config.seed)
