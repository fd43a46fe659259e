"""Try an ILQL policy at several steering strengths."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from trimtab.methods.rollouts import sample_table
from trimtab.methods.scoring import Scorer, score
from trimtab.methods.target import Feature
from trimtab.models.policy import Policy
from trimtab.models.text import Prompt
from trimtab.training.events import FreshSamples, Subscriber
from trimtab.training.randomness import generator

Sweep = dict[float, dict[str, float]]


def repetition(text: str) -> float:
    """The share of a text's word pairs that it has used before."""
    pairs = list(pairwise(text.lower().split()))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0


def sweep(
    policy: Policy,
    prompts: Sequence[Prompt],
    reward: Scorer | None,
    betas: Sequence[float],
    seed: object,
    emit: Subscriber,
    step: int = 0,
    features: Sequence[Feature] = (),
) -> Sweep:
    """Each beta's mean reward and repetition. All get the same random numbers, which sharpens the contrast."""
    assert policy.steering
    saved, results = policy.steering.beta, {}
    for beta in betas:
        policy.steering.beta = beta
        samples = policy.sample(prompts, generator("sweep", seed))
        columns = {"reward": score(reward, samples)} if reward else {}
        columns |= {feature.name: feature.of(samples) for feature in features}
        emit(FreshSamples(step, sample_table(samples, **columns), table=f"beta_{beta:g}"))
        results[beta] = {name: column.mean().item() for name, column in columns.items()}
        results[beta]["repetition"] = fmean(map(repetition, samples.texts))
    policy.steering.beta = saved
    return results


def as_metrics(results: Sweep) -> dict[str, float]:
    return {f"beta_{beta:g}/{name}": value for beta in results for name, value in results[beta].items()}


def best_beta(results: Sweep, max_repetition: float) -> float:
    """The best reward among the betas that do not repeat themselves. Without a reward, the strongest."""
    limit = max(max_repetition, min(result["repetition"] for result in results.values()))
    fluent = [beta for beta, result in results.items() if result["repetition"] <= limit]
    return max(fluent, key=lambda beta: results[beta].get("reward", beta))
