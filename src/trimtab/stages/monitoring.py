"""Train a stage's learner under the monitor."""

import time
from collections.abc import Sequence
from typing import Any

from trimtab.data.content import Prompt
from trimtab.data.examples import good_examples
from trimtab.data.split import is_for_gate
from trimtab.data.token_tables import Split
from trimtab.evaluation.health import Health
from trimtab.evaluation.measurement import by_source, improvement
from trimtab.evaluation.monitor import MonitoredLearner
from trimtab.models.policy import Policy
from trimtab.rollouts.source import RolloutSource, draw_prompts
from trimtab.stages.job import Job, Results
from trimtab.training.loop import Learner, train

ERROR = 0.2  # a check's few samples get less benefit of the doubt, or it would keep what the gate then refuses


def train_monitored(
    job: Job,
    learner: Learner[Any],
    policy: Policy,
    source: RolloutSource,
    rows: Split | None,
    prompts: Sequence[Prompt] = (),
) -> Results:
    """Train, and leave the kept weights in the policy. Without `prompts`, the checks use those of the `rows`."""
    config, monitored = job.config, None
    if config.monitor.is_on:
        health = _health(job, policy, source, rows, prompts)
        monitored = MonitoredLearner(learner, policy, source, health, config.monitor, config.seed)

    started = time.monotonic()
    resumed_from = train(monitored or learner, config.seed, job.emit, job.checkpoints)
    results: Results = {"steps": learner.steps, "kept_step": learner.steps, "resumed_from": resumed_from}
    results["train_seconds"] = time.monotonic() - started
    if monitored:
        metrics, gamed = monitored.conclude()
        results |= metrics | {"alarm": monitored.is_unsound}
        job.reasons += filter(None, [gamed])
    results |= learner.finish(results["steps"])
    return results | (_held_out_results(learner, rows) if rows else {})


def _health(job: Job, policy: Policy, source: RolloutSource, rows: Split | None, prompts: Sequence[Prompt]) -> Health:
    config, codec, max_length = job.config, policy.codec, job.whole_config.data.max_length
    role = job.whole_config.policy_data if "tokenize" in job.inputs else "demonstrations"
    # Training rows never stand in for these, since a model may know them by heart.
    keys = set(rows.check.column("prompt_id")) if rows else set()
    examples = good_examples(job.roles, role, lambda key, _: key in keys) if keys else []
    if not prompts:
        limit = codec.room_for_prompt(source.generation.max_new_tokens, max_length)
        asked = [each.prompt for each in examples or good_examples(job.roles, role, lambda _, held: not held)]
        prompts = [codec.prompt(each, limit) for each in asked or [""]]
    drawn = draw_prompts(prompts, config.monitor.samples_for(bool(source.scorers)), config.seed)
    return Health(drawn, examples, codec, source.generation, max_length, config.evaluate.skip_health, error=ERROR)


def _held_out_results(learner: Learner[Any], rows: Split) -> Results:
    gains, keys = learner.held_out_gains(), rows.validation.column("prompt_id")
    assert gains
    results = improvement(gains.rows, keys, gains.moved, rows.held_out)
    for name, own in by_source(rows.validation.column("source")).items():
        results |= {
            f"{name}/{key}": value for key, value in (learner.held_out_metrics(own) | {"rows": len(own)}).items()
        }
    not_the_gates = [row for row, key in enumerate(keys) if not is_for_gate(key)]
    return results | ({"sweep_score": gains.scores[not_the_gates].mean().item()} if not_the_gates else {})
