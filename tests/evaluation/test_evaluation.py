import pytest
import torch

from trimtab.evaluation.alarm import alarm
from trimtab.evaluation.diagnostics import calibration, diagnose
from trimtab.evaluation.gate import broken_limit, is_beyond_noise, lead_in_distance, lead_in_score
from trimtab.evaluation.intervals import Resampling
from trimtab.evaluation.measurement import distinct, wins
from trimtab.methods.reward_modelling import Comparison
from trimtab.models.reward import RewardModel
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


@pytest.mark.parametrize(("prompts", "each"), [(1, 64), (8, 8), (64, 1)])
def test_at_most_a_tenth_of_200_equal_challengers_are_promoted(prompts, each):
    """Each model is better on some prompts and worse on others, and both are equal on average."""
    rng, rows = generator(prompts), names(prompts, each)

    def scores():
        return clustered(rng, prompts, each) if prompts > 1 else torch.randn(each, generator=rng)

    assert sum(is_beyond_noise(lead_in_score(scores(), scores(), rows)) for _ in range(200)) <= 20
    assert sum(is_beyond_noise(lead_in_score(scores() + 3, scores(), rows)) for _ in range(20)) >= 18


def test_the_same_holds_for_distance_from_the_targets():
    rng, target = generator(0), torch.tensor([0.8])

    def promoted(ours, theirs):
        features = [(torch.rand(128, 1, generator=rng) < share).float() for share in (ours, theirs)]
        return is_beyond_noise(lead_in_distance(*features, target, range(128)))

    assert sum(promoted(0.6, 0.6) for _ in range(200)) <= 20
    assert promoted(0.8, 0.4) and not promoted(1.0, 0.8)


def test_limits():
    metrics = {"kl": 5.0, "odd": float("nan")}
    assert broken_limit("kl", metrics, 1, 5) is None
    assert "above its limit of 4" in broken_limit("kl", metrics, None, 4)
    assert "below" in broken_limit("odd", metrics, 0, None)
    assert "did not measure" in broken_limit("other", metrics, 0, None)


def test_the_alarm_needs_a_rising_reward_and_more_than_noise():
    rng = generator(0)

    def check(reward=0.0, judge=0.0, repetition=0.0):
        noise = torch.randn(2, 64, generator=rng)
        return {"reward": reward + noise[0], "judge": judge + noise[1], "repetition": torch.full((64,), repetition)}

    assert "judge" in alarm(check(), check(2, -1), range(64))
    assert "repeated" in alarm(check(), check(2, 1, repetition=0.6), range(64))
    assert alarm(check(), check(-2, -1), range(64)) is None
    assert sum(alarm(check(), check(2), range(64)) is not None for _ in range(50)) <= 2


def test_distinct_pairs_and_wins():
    assert distinct(["a b c", "A b", ""], 2)(torch.tensor([True, True, True])) == 2 / 3
    assert wins(torch.tensor([1.0, 2, 3]), torch.tensor([2.0, 2, 2])).tolist() == [0, 0.5, 1]


def test_calibration_bands():
    bands = calibration(torch.tensor([0.52, 0.58, 1.0]), torch.tensor([0.0, 1.0, 1.0]))
    assert bands == [
        pytest.approx({"confidence": 0.55, "accuracy": 0.5, "rows": 2}),
        {"confidence": 1, "accuracy": 1, "rows": 1},
    ]


def test_a_head_of_zeros_is_not_accurate(models):
    model = RewardModel.new(models(), "{prompt}", "fp32", 0)
    model.classifier.score.weight.data.zero_()
    metrics = diagnose(model, [Comparison([n], [[5, 6], [7]], [0]) for n in range(10)]).metrics
    assert (metrics["accuracy"], metrics["ties"], metrics["longer_wins_accuracy"]) == (0.5, 10, 1)
