"""The gate on simulated scores: how often it promotes, and what it says."""

from dataclasses import dataclass, replace

import pytest
import torch

from benchmarks.gate import CHAMPION, SHAPES, Night
from trimtab.config.gate import Promote
from trimtab.evaluation.intervals import clustered_mean
from trimtab.gate.criteria import GreedyCriterion, LeadCriterion, SuiteCriterion, broken_limit
from trimtab.gate.sequential import CHALLENGER, ERROR, Entry, Scored, hold_contest, plan_looks
from trimtab.training.randomness import generator

LOOKS = plan_looks(256, 2048)


def promoted(nights, *arguments, kind=Night, **options):
    return sum(bool(kind(night, *arguments, **options).finding().passed) for night in range(nights))


def contest(criteria, means, seed=0):
    """Each model's scores are 1 with the chance that `means` gives for it in that criterion, and else 0."""

    def respond(entry, draw):
        chances = torch.tensor(means[entry.criterion][entry.model])
        scores = torch.rand(len(draw.rows), *chances.shape, generator=generator(entry, draw.seed)) < chances
        return Scored(draw.rows, [entry.model] * len(scores), torch.ones(len(scores), 3).double(), scores.double())

    rivals = [model for model in next(iter(means.values())) if model != CHALLENGER]
    return hold_contest(criteria, rivals, lambda draws: {each: respond(each, draws[each]) for each in draws}, seed)


@pytest.mark.slow
def test_a_year_of_nights():
    assert promoted(365, 0) <= 0.03 * 365
    assert promoted(365, -0.1) <= 0.005 * 365
    assert promoted(365, 0.2) >= 0.9 * 365


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["binary, one in twenty passes", "rare large losses, challenger only"])
def test_equal_challengers_with_skewed_scores_are_rarely_promoted(shape):
    assert promoted(150, 0, SHAPES[shape]) <= 0.03 * 150


@dataclass(frozen=True)
class MostlyUnscored(Night):
    def respond(self, model, draw):
        scored = super().respond(model, draw)
        return replace(scored, scores=scored.scores.where(draw.rows % 5 == 0, torch.nan))


def test_prompts_on_which_neither_model_gets_a_score_are_no_evidence():
    assert promoted(40, 0, kind=MostlyUnscored) <= 1 and promoted(10, 0.5, kind=MostlyUnscored) == 10
    assert MostlyUnscored(0, 0).finding().figures["prompts"] <= 200
    nothing = Night(0, 0, lambda quality, *_: quality * torch.nan).finding()
    assert nothing.passed is False and "Too few responses got a score" in nothing.reason


@dataclass(frozen=True)
class HidesItsWorst(Night):
    """The challenger is no better, but its responses below a quantile get no score."""

    hidden: float = 0.0

    def respond(self, model, draw):
        scored = super().respond(model, draw)
        is_hidden = (scored.scores < scored.scores.quantile(self.hidden)) & (model == CHALLENGER)
        return replace(scored, scores=scored.scores.masked_fill(is_hidden, torch.nan))


@pytest.mark.parametrize("hidden", [0.04, 0.2, 0.89])
def test_a_challenger_gains_nothing_by_responses_that_get_no_score(hidden):
    assert promoted(10, 0, kind=HidesItsWorst, hidden=hidden) == 0
    assert ("got no score, against 0%" in HidesItsWorst(0, 3, hidden=hidden).finding().reason) == (hidden > 0.05)


@dataclass(frozen=True)
class FlakyJudge(Night):
    def respond(self, model, draw):
        scored = super().respond(model, draw)
        fails = torch.rand(len(draw.rows), generator=generator("flaky", model, draw.seed)) < 0.03
        return replace(scored, scores=scored.scores.masked_fill(fails, torch.nan))


@pytest.mark.slow
def test_a_judge_that_fails_now_and_then_for_both_does_not_block_a_better_challenger():
    assert promoted(10, 0.3, kind=FlakyJudge) == 10 and promoted(100, 0, kind=FlakyJudge) <= 3


def test_the_looks_double_and_spend_the_error_once():
    looks = plan_looks(100, 500)
    assert [(look.start, look.stop) for look in looks] == [(0, 100), (100, 200), (200, 400), (400, 500)]
    assert sum(look.error for look in looks) == pytest.approx(ERROR)
    assert [look.is_last for look in looks] == [False, False, False, True]
    assert plan_looks(100, 50) == [(0, 100, ERROR, True)]


def test_an_interval_is_students_on_prompts_and_longer_on_the_side_of_a_tail():
    values = torch.arange(10.0).double()
    assert clustered_mean(values, torch.arange(10), 0.025) == pytest.approx((4.5, 2.334, 6.666), abs=2e-3)
    repeated = clustered_mean(values.repeat(5), torch.arange(10).repeat(5), 0.025)
    assert repeated == pytest.approx((4.5, 2.334, 6.666), abs=2e-3), "repeats of a prompt are no new evidence"
    mean, low, high = clustered_mean(-values.exp(), torch.arange(10), 0.025)
    assert mean - low > 1.2 * (high - mean)


def test_a_clear_result_takes_one_look_and_a_close_one_more():
    assert Night(0, 1).finding().figures["samples"] == Night(0, -1).finding().figures["samples"] == 256
    assert Night(0, 0.1).finding().figures["samples"] > 256


def test_each_seed_draws_its_own_prompts_and_no_prompt_twice():
    criteria, means = (
        {"lead": LeadCriterion("score", torch.arange(5000), LOOKS)},
        {"lead": {CHALLENGER: 0.5, CHAMPION: 0.5}},
    )
    first, again, other = (contest(criteria, means, seed).responses for seed in (0, 0, 1))
    ours, theirs = (Entry("lead", model) for model in (CHALLENGER, CHAMPION))
    assert first[ours].rows.tolist() == first[theirs].rows.tolist() == again[ours].rows.tolist()
    assert len(first[ours].rows.unique()) == len(first[ours].rows) > 256
    assert torch.isin(first[ours].rows[:256], other[ours].rows[:256]).sum() < 40


def test_a_no_tells_worse_from_too_few_prompts_and_the_number_that_it_asks_for_does():
    assert Night(0, -0.3).finding().reason.startswith("It is worse than the champion")
    assert "needs at least 7" in Night(0, 3, prompts=6).finding().reason

    few = [Night(night, 0.3, prompts=40, gate=Promote(samples=40, max_samples=40)) for night in range(40)]
    refused = [(night, finding) for night in few if not (finding := night.finding()).passed]
    assert len(refused) > 30 and all("too few prompts to tell" in finding.reason for _, finding in refused)
    passed = 0
    for night, finding in refused:
        needed = finding.figures["prompts_needed"]
        assert f"About {needed:,}" in finding.reason
        gate, lead = Promote(samples=needed, max_samples=needed), max(0.1, finding.figures["lead"])
        passed += replace(night, lead=lead, prompts=needed, gate=gate).finding().passed
    assert passed > 0.65 * len(refused)


def test_on_a_single_prompt_responses_are_the_evidence_and_a_few_are_not_enough():
    means = {"lead": {CHALLENGER: 1.0, CHAMPION: 0.0}}
    for limit, passes in ((4, False), (8, True)):
        criterion = LeadCriterion("score", torch.arange(1), plan_looks(4, limit), only_these_prompts=True)
        assert contest({"lead": criterion}, means).findings["lead", CHAMPION].passed is passes


def test_a_challenger_must_beat_every_rival():
    criteria = {"lead": LeadCriterion("score", torch.arange(300), LOOKS)}
    findings = contest(criteria, {"lead": {CHALLENGER: 0.5, CHAMPION: 0.1, "the base": 0.8}}).findings
    assert [finding.passed for finding in findings.values()] == [True, False]


@dataclass(frozen=True)
class WordyNight(Night):
    """The challenger writes twice as much, and the judge adds `bias` of the length to a response's quality."""

    bias: object = None
    noise: float = 1.0

    def respond(self, model, draw):
        scored = super().respond(model, draw)
        lengths = scored.lengths * (2 if model == CHALLENGER else 1)
        return replace(scored, lengths=lengths, scores=self.noise * scored.scores + self.bias(lengths[:, 0]))


BIASES = {
    "linear": lambda length: length / 20,
    "logarithmic": torch.log,
    "square root": torch.sqrt,
    "levelling off": lambda length: length.clamp(max=25) / 10,
}


@pytest.mark.parametrize("bias", BIASES.values(), ids=BIASES)
def test_a_lead_from_length_alone_is_refused_and_a_true_one_beside_it_is_not(bias):
    for noise in (0, 1):
        findings = [WordyNight(night, 0, bias=bias, noise=noise).finding() for night in range(8)]
        assert all(each.passed is False and each.reason.startswith("Length alone") for each in findings)
    assert WordyNight(0, 0, bias=bias, gate=Promote(allow_length_lead=True)).finding().passed
    better = WordyNight(0, 1, bias=bias).finding()
    assert better.passed and better.figures["lead_at_equal_length"] == pytest.approx(1, abs=0.3)


def is_closer_to_the_target(challenger_share, champion_share, seed=0):
    criteria = {"lead": LeadCriterion("closeness", torch.arange(500), LOOKS, targets=torch.tensor([0.8]))}
    means = {"lead": {CHALLENGER: [challenger_share], CHAMPION: [champion_share]}}
    return contest(criteria, means, seed).findings["lead", CHAMPION].passed


def test_overshooting_a_target_is_no_improvement_and_nor_is_an_equal_distance():
    assert is_closer_to_the_target(0.8, 0.6)
    assert not is_closer_to_the_target(1.0, 0.8)
    for shares in ((0.6, 0.6), (0.8, 0.8), (0.9, 0.7)):
        assert sum(is_closer_to_the_target(*shares, seed) for seed in range(40)) <= 1


@pytest.mark.parametrize(
    ("score", "max_drop", "holds"),
    [(0.9, 0.05, True), (0.88, 0.05, True), (0.82, 0.05, False), (0.9, None, True), (0.82, None, False)],
)
def test_a_suite_is_sampled_until_noise_does_not_decide(score, max_drop, holds):
    criteria = {"sums": SuiteCriterion("sums", torch.arange(50), LOOKS, max_drop)}
    for seed in range(10):
        [finding] = contest(criteria, {"sums": {CHALLENGER: score, CHAMPION: 0.9}}, seed).findings.values()
        assert finding.passed is holds and "The suite sums" in finding.reason


def test_limits():
    metrics = {"kl": 5.0, "odd": float("nan")}
    assert broken_limit("kl", metrics, 1, 5) is None
    assert "above its limit of 4" in broken_limit("kl", metrics, None, 4)
    assert "below" in broken_limit("odd", metrics, 0, None)
    assert "did not measure" in broken_limit("other", metrics, 0, None)


@pytest.mark.parametrize(("fall", "spread", "holds"), [(0.3, 0, False), (0.3, 5, True), (0.6, 5, False)])
def test_a_sure_fall_under_greedy_decoding_counts_unless_it_is_tiny_by_a_learned_scorer(fall, spread, holds):
    rows = torch.arange(16)
    ours, theirs = (Scored(rows, [""] * 16, rows, torch.full([16], score), None) for score in (7 - fall, 7.0))
    assert GreedyCriterion(rows, [], lambda: spread).judge(ours, theirs, "the champion", None).passed == holds
