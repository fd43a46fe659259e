"""Confidence intervals have the width and the coverage that they claim."""

import pytest
import torch

from trimtab.evaluation.intervals import Resampling
from trimtab.training.randomness import generator


def clustered(rng, prompts, each):
    """Scores whose prompt matters as much as their response."""
    return (torch.randn(prompts, 1, generator=rng) + torch.randn(prompts, each, generator=rng)).flatten()


def names(prompts, each):
    return [prompt for prompt in range(prompts) for _ in range(each)]


def test_the_interval_of_a_mean_is_students():
    values = torch.randn(50, generator=generator(0))
    estimate = Resampling(range(50)).mean(values)
    assert estimate.value == pytest.approx(values.mean().item(), abs=1e-6)
    assert estimate.high - estimate.value == pytest.approx(2.0096 * values.std().item() / 50**0.5, rel=0.1)


@pytest.mark.parametrize(("prompts", "each"), [(6, 20), (40, 4)])
def test_intervals_cover_the_truth_when_responses_share_prompts(prompts, each):
    rng, resampling = generator(0), Resampling(names(prompts, each))
    estimates = [resampling.mean(clustered(rng, prompts, each)) for _ in range(200)]
    assert 0.9 <= sum(low <= 0 <= high for _, low, high in estimates) / 200 <= 0.99


def test_a_perfect_share_still_has_wilsons_interval():
    assert Resampling(range(20)).share(torch.ones(20)) == pytest.approx((1, 0.8389, 1), abs=1e-4)


def test_rows_without_a_score_count_as_if_they_had_not_been_sampled():
    scores, resampling = torch.full([200], torch.nan), Resampling(range(200))
    scores[::10] = torch.randn(20, generator=generator(0))
    assert resampling.mean(scores) == Resampling(range(20)).mean(scores[::10])
    scores[::10] = 1
    assert resampling.share(scores) == pytest.approx((1, 0.8389, 1), abs=1e-4)
