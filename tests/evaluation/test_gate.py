"""The gate promotes a better challenger, and an equal one no more often than its interval allows."""

import pytest
import torch

from tests.evaluation.test_intervals import clustered, names
from trimtab.evaluation.gate import broken_limit, is_beyond_noise, lead_in_distance, lead_in_score
from trimtab.training.randomness import generator


def is_the_nominal_rate(verdicts):
    """An equal challenger passes 2.5 % of the time. Allow three standard deviations: 30 to 70 of 2,000."""
    return abs(sum(verdicts) - 0.025 * len(verdicts)) <= 3 * (0.025 * 0.975 * len(verdicts)) ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("prompts", "each"), [(1, 64), (6, 8)])
def test_one_in_forty_equal_challengers_is_promoted(prompts, each):
    """Each model is better on some prompts and worse on others, and both are equal on average."""
    rng, rows = generator(prompts), names(prompts, each)

    def scores():
        return clustered(rng, prompts, each) if prompts > 1 else torch.randn(each, generator=rng)

    assert is_the_nominal_rate([is_beyond_noise(lead_in_score(scores(), scores(), rows)) for _ in range(2000)])


def test_a_small_lead_counts_when_it_holds_on_every_prompt():
    rng = generator(0)
    champion = 10 * torch.randn(64, generator=rng)
    challenger = champion + 0.5 + 0.3 * torch.randn(64, generator=rng)
    assert is_beyond_noise(lead_in_score(challenger, champion, range(64)))
    assert not is_beyond_noise(lead_in_score(champion, challenger, range(64)))
    assert not is_beyond_noise(lead_in_score(champion, champion, range(64)))


def is_closer_to_the_target(challenger_share, champion_share, rng):
    features = [(torch.rand(128, 1, generator=rng) < share).float() for share in (challenger_share, champion_share)]
    return is_beyond_noise(lead_in_distance(*features, torch.tensor([0.8]), range(128)))


@pytest.mark.slow
def test_one_in_forty_equally_distant_challengers_is_promoted():
    rng = generator(0)
    assert is_the_nominal_rate([is_closer_to_the_target(0.6, 0.6, rng) for _ in range(800)])


def test_overshooting_the_target_is_no_improvement():
    assert is_closer_to_the_target(0.8, 0.4, generator(0))
    assert not is_closer_to_the_target(1.0, 0.8, generator(0))


def test_limits():
    metrics = {"kl": 5.0, "odd": float("nan")}
    assert broken_limit("kl", metrics, 1, 5) is None
    assert "above its limit of 4" in broken_limit("kl", metrics, None, 4)
    assert "below" in broken_limit("odd", metrics, 0, None)
    assert "did not measure" in broken_limit("other", metrics, 0, None)
