"""The rules of the race against TRL, on scripted runs, and trimtab's own side of it, on a tiny model."""

import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks import gpu_check
from benchmarks.versus import ours, race, summary
from benchmarks.versus.workloads import KL_BUDGET, WORKLOADS, Run, Workload
from trimtab.models.reward import RewardModel

WORKLOAD = Workload("rloo", "RLOO", "positive share", 0.5, (1, 2, 0.5), most_steps=20, steps_between_checks=2)
SIDES = [race.Side("trimtab", "ours"), race.Side("TRL", "peer")]
SECONDS_A_STEP = {"trimtab": 1, "TRL": 3}


def scripted_race(monkeypatch, gain_a_step, kl=lambda rate, steps: 1):
    referee = SimpleNamespace(load=lambda weights: None, quality=lambda: 0)

    def reports(side, run):
        for steps in range(2, run.steps + 1, 2):
            quality = steps * gain_a_step(side.name, run.rate, run.seed)
            referee.quality, referee.kl = lambda quality=quality: quality, lambda steps=steps: kl(run.rate, steps)
            yield steps, steps * SECONDS_A_STEP[side.name], 10**9

    monkeypatch.setattr(race, "reports", reports)
    return list(race.race(SIDES, Run(WORKLOAD, None, None, [], 1, 0, WORKLOAD.most_steps, False, None), referee))


def test_each_side_goes_on_with_its_own_best_rate(monkeypatch, tmp_path):
    def gain(side, rate, seed):
        return 0.1 * (rate if side == "trimtab" else 1 / rate) / (1 + seed * (side == "TRL"))

    results = scripted_race(monkeypatch, gain)
    summary.save(results, tmp_path / "rloo.json")
    [sides] = summary.load(tmp_path).values()
    assert [(each.rate, each.seconds) for each in sides["trimtab"]] == [(2, pytest.approx(2.5))] * 3
    assert [(each.rate, each.seconds) for each in sides["TRL"]] == [(0.5, pytest.approx(s)) for s in (7.5, 15, 22.5)]
    assert "**6.00** (3.00 to 9.00)" in summary.table(summary.load(tmp_path))


def test_a_run_past_the_kl_budget_has_not_reached_the_target(monkeypatch):
    results = scripted_race(monkeypatch, lambda side, rate, seed: 0.1 * rate, lambda rate, steps: KL_BUDGET * rate)
    assert {each.seconds for each in results if each.rate == 2} == {math.inf}
    assert {each.rate for each in results if each.seed} == {1}


def test_a_missed_target_counts_in_the_median_and_is_shown(monkeypatch, tmp_path):
    def gain(side, rate, seed):
        return [0.1, 0, 0.05][seed] if side == "trimtab" else 0.1

    summary.save(scripted_race(monkeypatch, gain), tmp_path / "rloo.json")
    assert "**1.50** (1.50 to 3.00) | 5, missed, 10 / 15, 15, 15" in summary.table(summary.load(tmp_path))
    _target, reached, missed, *_ = summary.chart(summary.load(tmp_path)).axes[0].lines
    assert (reached.get_linestyle(), missed.get_linestyle()) == ("-", ":")
    assert reached.get_xydata().flatten().tolist() == pytest.approx([0, 0, 2, 0.2, 4, 0.4, 6, 0.6])


def test_the_kl_counts_where_the_target_is_met_and_not_at_the_next_check(monkeypatch):
    results = scripted_race(monkeypatch, lambda side, rate, seed: 0.1, lambda rate, steps: 0.19 * KL_BUDGET * steps)
    assert results[0].checks[-1].kl > KL_BUDGET
    assert (results[0].steps, results[0].kl) == pytest.approx((5, 0.95 * KL_BUDGET))


@pytest.mark.parametrize("name", WORKLOADS)
def test_trimtab_takes_the_steps_of_every_workload(models, tmp_path, name):
    rng, steps = random.Random(0), []
    texts = [[rng.randrange(2, 300) for _ in range(5)] for _ in range(48)]
    rows = list(zip(texts[::3], texts[1::3], texts[2::3], strict=True)) if name in ("reward", "dpo") else texts[:32]
    RewardModel.new(models(), "{prompt}", "fp32", 0).save(tmp_path)
    run = Run(replace(WORKLOADS[name], warmup_steps=0), models(), tmp_path, rows, 1e-3, 0, 2, False, None)
    ours.train(run, SimpleNamespace(start=lambda model: None, count_step=lambda: steps.append(1)))
    assert len(steps) == 2


def test_a_part_of_gpu_check_that_fails_or_hangs_hides_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "RESERVED_SECONDS", 2)
    parts = {"broken": "absent_module", "hung": "timeit -n9999999999 1+1", "well": "calendar 2027 1"}
    assert not gpu_check.check(parts, file := tmp_path / "report.md", seconds=6)
    for words in ("broken | FAILED", "No module named", "hung | FAILED", "out of time", "well | passed", "January"):
        assert words in file.read_text()
    assert gpu_check.check({"well": parts["well"]}, file, seconds=60)
