"""Tune the policy by the config's method."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import pyarrow.parquet as pq

from trimtab.data.token_tables import Records, Split
from trimtab.distributed import ranks
from trimtab.methods.base import PolicyLearner, Task
from trimtab.models.policy import Policy
from trimtab.models.policy_files import save_policy
from trimtab.rollouts.source import RolloutSource, loaded
from trimtab.sampling.sampler import BUILTIN
from trimtab.stages.job import Job, Results
from trimtab.stages.monitoring import train_monitored
from trimtab.training.loop import Learner


def run(job: Job) -> Results:
    config = job.config
    rows = Split.read(job.input("tokenize"), config.monitor.is_on) if job.whole_config.policy_data else None
    tokens = rows.train.token_ids() if rows else ()
    policy = job.models.policy_to_tune(config.policy, resolve_name(config.policy.policy_class), tokens=tokens)
    task = _task(job, policy, rows)
    learner = config.policy.build(task)
    source = _source_for_checks(job, learner, policy)
    has_own_prompts = rows and not (source.scorers or job.environment or job.whole_config.label)
    results = train_monitored(job, learner, policy, source, rows, () if has_own_prompts else job.prompts.check)
    _publish(job, policy)
    if ranks.is_rank_zero():
        job.record_origin(_conversations(job, task, rows, not has_own_prompts), _target(job, learner))
    data = job.whole_config.data
    return results | job.row_counts(job.whole_config.policy_data or data.role_of_prompts)


def _publish(job: Job, policy: Policy) -> None:
    """Save the policy in the stage's folder. Every rank must call this."""
    adapter = None
    if job.config.policy.publish == "adapter":
        from trimtab.models.adapters import Adapter

        adapter = Adapter.of(policy.lm, job.models.adapter_base())
    else:
        policy.make_plain()
    if ranks.is_rank_zero():
        save_policy(policy, job.folder, adapter)


def _task(job: Job, policy: Policy, rows: Split | None) -> Task:
    settings = job.config.policy
    task = Task(policy, job.prompts.tuning, job.reward, job.config.seed, emit=job.emit, environment=job.environment)
    if settings.learns_from == "texts":
        corpus = job.input("cache-rewards")
        table = pq.read_table(corpus, filters=[("held_out", "=", False)]) or pq.read_table(corpus)
        texts, checked = Records[Any](table.rename_columns({"opening_id": "prompt_id"}), dict), job.prompts.set_aside
        task = replace(task, rows=texts.divided(checked.__contains__)[1] or texts)
    elif rows:
        task = replace(task, rows=rows.train, held_out_rows=rows.validation, check_rows=rows.check)
    if settings.named_teacher():
        task = replace(task, teacher=job.teacher())
    features = [job.scorers.feature(name, spec) for name, spec in settings.named_features().items()]
    return replace(task, constraints=job.scorers.constraints(settings.named_constraints()), features=features)


def _conversations(job: Job, task: Task, rows: Split | None, uses_prompts: bool) -> set[int]:
    """Return all that has shaped the policy: by training it or its reward model, or by choosing its checkpoint."""
    if not rows and job.whole_config.trains_reward:
        rows = Split.read(job.input("tokenize"))
    tables = [task.rows, *((job.prompts.tuning, job.prompts.check) if uses_prompts else ())]
    return set().union(*(each.conversations() for each in (rows, *tables) if each))


def _target(job: Job, learner: PolicyLearner[Any]) -> dict[str, Any] | None:
    constraints = [spec.model_dump() | {"name": name} for name, spec in job.config.policy.named_constraints().items()]
    return (target := learner.describe_target()) and {"constraints": constraints, **target}


def _source_for_checks(job: Job, learner: Learner[Any], policy: Policy) -> RolloutSource:
    config, settings = job.config, job.config.policy
    judge = config.evaluate.judge if config.monitor.is_on else None
    # The gate goes by the constraints if there is no reward, so a judge must not choose the checkpoint then.
    is_judged = judge and (job.reward or not settings.named_constraints())
    scorers = loaded(reward=job.reward, judge=job.scorers.load(judge) if judge and is_judged else None)
    generation = config.generation if settings.learns_from == "prompts" else replace(config.generation, engine=BUILTIN)
    # A judge's scores are shown against the KL. Nothing else is worth a second model.
    reference = getattr(learner, "reference", None) or (policy.reference() if judge else None)
    return RolloutSource(generation, scorers, reference, environment=job.environment)
