"""Tune the policy by the config's method."""

import logging
import time
from typing import Any

import pyarrow.parquet as pq

from trimtab.config.schema import DPGConfig
from trimtab.data.token_tables import Records
from trimtab.evaluation.alarm import Monitored
from trimtab.evaluation.measurement import Instruments, draw_prompts
from trimtab.methods.choice import sampling_method
from trimtab.methods.dpg import DPG
from trimtab.methods.ilql import ILQL, Episode
from trimtab.methods.rollouts import Environment
from trimtab.methods.settings import ILQLSettings
from trimtab.methods.sweep import Sweep, as_metrics, best_beta, sweep
from trimtab.methods.target import Feature
from trimtab.models import ranks
from trimtab.models.policy import Policy
from trimtab.models.policy_files import save_policy
from trimtab.stages.job import Job, Results
from trimtab.stages.origin import record_origin
from trimtab.training.events import Metrics
from trimtab.training.loop import Method, train

log = logging.getLogger(__name__)


def run(job: Job) -> Results:
    config, policy = job.config, job.base_policy(job.config.policy)
    method = _method(job, policy)
    monitored = _monitored(job, method, policy)

    started = time.monotonic()
    resumed_from = train(monitored or method, config.seed, job.emit, job.checkpoints)
    results: Results = {"steps": method.steps, "resumed_from": resumed_from}
    results["train_seconds"] = time.monotonic() - started

    if monitored:
        metrics, alarm = monitored.conclude()
        results |= metrics | {"alarm": alarm is not None}
        job.reasons += filter(None, [alarm])
    if isinstance(method, ILQL):
        swept, settings = _sweep(job, policy, method.settings, results["steps"]), method.settings
        best = best_beta(swept, settings.max_repetition)
        results["beta"] = method.heads.beta = best if settings.beta is None else settings.beta
    policy.make_plain()
    if ranks.is_leader():
        save_policy(policy, job.folder)
        record_origin(job, method)
    return results


def _method(job: Job, policy: Policy) -> Method[Any]:
    settings, seed = job.config.policy, job.config.seed
    if isinstance(settings, ILQLSettings):
        return ILQL(policy, _episodes(job, policy), settings, seed, lambda n: _sweep(job, policy, settings, n))
    prompts = job.prompts.tuning
    if not isinstance(settings, DPGConfig):
        return sampling_method(policy, prompts, job.reward, settings, seed)
    if len(prompts) > settings.max_prompts:
        log.warning("DPG tunes on %d of the %d prompts: policy.max_prompts.", settings.max_prompts, len(prompts))
    features = [job.scorers.feature(name, spec) for name, spec in settings.features.items()]
    return DPG(policy, prompts, job.reward, settings, seed, job.scorers.constraints(settings), features)


def _monitored(job: Job, method: Method[Any], policy: Policy) -> Monitored | None:
    config = job.config
    if not (config.monitor.checks and config.evaluate.judge):
        return None
    environment = getattr(method, "environment", None) or Environment(policy.reference(), job.reward)
    instruments = Instruments(environment, [Feature("judge", job.scorers.load(config.evaluate.judge))])
    return Monitored(method, policy, instruments, job.prompts.tuning, config.monitor, config.seed)


def _episodes(job: Job, policy: Policy) -> Records[Episode]:
    def episode(input_ids: list[int], rewards: list[float], prompt_length: int, truncated: bool) -> Episode:
        ending = [] if truncated else policy.end_tokens[:1]
        ids, rewards = input_ids + ending, rewards + [0.0] * len(ending)
        # GPT-2 has a start token before an empty prompt and none before others. Half the texts teach each.
        if not prompt_length and (sum(ids) % 2 or len(ids) < 3):
            ids, rewards = [policy.codec.start, *ids], [0.0, *rewards]
        first = max(1, prompt_length)
        return Episode(ids[:first], ids[first:], rewards[first:])

    columns = ["input_ids", "rewards", "prompt_length", "truncated"]
    table = pq.read_table(job.input("cache-rewards"), columns=columns, filters=[("held_out", "=", False)])
    return Records(table, episode)


def _sweep(job: Job, policy: Policy, settings: ILQLSettings, step: int) -> Sweep:
    prompts = draw_prompts(job.prompts.evaluation, settings.sweep_samples, job.config.seed)
    swept = sweep(policy, prompts, job.reward, settings.betas, ("tuning", job.config.seed), job.emit, step)
    job.emit(Metrics(step, as_metrics(swept)))
    return swept
