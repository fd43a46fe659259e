"""Try an ILQL policy at several steering strengths."""

from collections.abc import Sequence
from statistics import fmean

from trimtab.data.content import Prompt
from trimtab.methods.base import Task
from trimtab.methods.rollouts import sample_table
from trimtab.sampling.sampler import sample
from trimtab.scorers.scoring import repetition, score
from trimtab.tracking.events import FreshSamples
from trimtab.training.randomness import generator

Sweep = dict[float, dict[str, float]]


def sweep(task: Task, prompts: Sequence[Prompt], betas: Sequence[float], seed: object, step: int = 0) -> Sweep:
    """Return each beta's mean reward and repetition. All betas share one seed, so the comparison is paired."""
    results = {}
    for beta in betas:
        with task.policy.steered(beta):
            samples = sample(task.policy, prompts, generator("sweep", seed))
        columns = {"reward": score(task.reward, samples)} if task.reward else {}
        columns |= {feature.name: feature.of(samples) for feature in task.features}
        task.emit(FreshSamples(step, sample_table(samples, **columns), table=f"beta_{beta:g}"))
        results[beta] = {name: column.mean().item() for name, column in columns.items()}
        results[beta]["repetition"] = fmean(map(repetition, samples.texts))
    return results


def as_metrics(results: Sweep) -> dict[str, float]:
    return {f"beta_{beta:g}/{name}": value for beta in results for name, value in results[beta].items()}


def best_beta(results: Sweep, max_repetition: float) -> float:
    """Return the beta with the top reward among those within `max_repetition`. With no reward, the largest."""
    limit = max(max_repetition, min(result["repetition"] for result in results.values()))
    fluent = [beta for beta, result in results.items() if result["repetition"] <= limit]
    return max(fluent, key=lambda beta: results[beta].get("reward", beta))
