"""Try an ILQL policy at several steering strengths."""

from collections.abc import Sequence
from statistics import fmean

from trimtab.data.content import Prompt
from trimtab.methods.base import Task
from trimtab.models.policy import Policy
from trimtab.rollouts.source import sample_table
from trimtab.sampling.sampler import Samples, sample
from trimtab.scorers.scoring import raw_scores, repetition, score_in_detail
from trimtab.tracking.events import FreshSamples
from trimtab.training.randomness import generator

Sweep = dict[float, dict[str, float]]


def name_of(beta: float) -> str:
    return f"beta_{beta:g}"


def sample_betas(
    policy: Policy, prompts: Sequence[Prompt], betas: Sequence[float], seed: object
) -> dict[float, Samples]:
    """Sample at each beta. All share one seed, so that their comparison is paired."""
    samples = {}
    for beta in betas:
        with policy.steered(beta):
            samples[beta] = sample(policy, prompts, generator("sweep", seed))
    return samples


def sweep(task: Task, prompts: Sequence[Prompt], betas: Sequence[float], seed: object, step: int) -> Sweep:
    """Return each beta's mean reward and repetition."""
    results = {}
    for beta, samples in sample_betas(task.policy, prompts, betas, seed).items():
        columns = {}
        if task.reward:
            rewards, details = score_in_detail(task.reward, samples)
            columns = {"reward": rewards, "reward_raw": raw_scores(details).to(rewards)}
        task.emit(FreshSamples(step, sample_table(samples, **columns), table=name_of(beta)))
        results[beta] = {name: column.nanmean().item() for name, column in columns.items()}
        results[beta]["repetition"] = fmean(map(repetition, samples.texts))
    return results


def as_metrics(results: Sweep) -> dict[str, float]:
    return {f"{name_of(beta)}/{name}": value for beta in results for name, value in results[beta].items()}


def best_beta(results: Sweep, max_repetition: float) -> float:
    """Return the beta with the top reward among those within `max_repetition`. With no reward, the largest."""
    limit = max(max_repetition, min(result["repetition"] for result in results.values()))
    fluent = [beta for beta, result in results.items() if result["repetition"] <= limit]
    return max(fluent, key=lambda beta: results[beta].get("reward", beta))
