"""The rules of the race against TRL, on scripted runs, and trimtab's own side of it, on a tiny model."""

import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.versus import ours, race, summary
from benchmarks.versus.products import Products
from benchmarks.versus.stopwatch import Report
from benchmarks.versus.workloads import KL_BUDGET, WORKLOADS, Run, Task
from tests.rollouts.agents import save_agent
from trimtab.data.turns import Demonstration
from trimtab.models.reward import RewardModel
from trimtab.operations.recipes import write_recipe

SIDES = [race.Side("trimtab", "ours"), race.Side("TRL", "peer")]
SECONDS_A_STEP = {"trimtab": 1, "TRL": 3}


def scripted_heat(monkeypatch, gain_a_step, target=None, seed=0, kl_a_step=0, name="ppo"):
    referee = SimpleNamespace(load=lambda weights: None)

    def reports(side, run):
        for steps in range(2, 21, 2):
            referee.quality = lambda steps=steps: steps * gain_a_step[side.name]
            referee.kl = lambda steps=steps: steps * kl_a_step
            yield Report(steps, steps * SECONDS_A_STEP[side.name], 10**9)

    monkeypatch.setattr(race, "reports", reports)
    return race.heat(SIDES, Run(replace(WORKLOADS[name], target=target), None, seed, False, None), referee, 0)


@pytest.mark.parametrize(("name", "sign"), [("grpo", 1), ("sft", -1)])
def test_the_target_is_where_the_worse_side_ends(monkeypatch, name, sign):
    results = scripted_heat(monkeypatch, {"trimtab": sign, "TRL": 4 * sign}, name=name)
    assert [(each.target, each.steps, each.seconds) for each in results] == [(20 * sign, 20, 20), (20 * sign, 5, 15)]


def test_a_target_that_the_start_meets_is_reached_by_neither_side(monkeypatch):
    assert {each.seconds for each in scripted_heat(monkeypatch, {"trimtab": 1, "TRL": -1})} == {math.inf}


def test_a_missed_target_counts_in_the_median_and_is_shown(monkeypatch, tmp_path):
    for seed, gain in [(1, 0.1), (0, 0.1), (1, 0), (2, 0.05)]:  # a seed's later run replaces its earlier one
        for result in scripted_heat(monkeypatch, {"trimtab": gain, "TRL": 0.1}, 0.5, seed):
            summary.save(result, tmp_path / "ppo.json")
    table = summary.table(summary.load(tmp_path))
    assert "**3.00** | 1.0 / 3.0 | 1.50 (1.50 to 3.00) | 5, missed, 10 / 15, 15, 15" in table
    reached, missed, *_ = summary.chart(summary.load(tmp_path)).axes[0].lines
    assert (reached.get_linestyle(), missed.get_linestyle()) == ("-", ":")
    assert reached.get_xydata().flatten().tolist() == pytest.approx([0, 0, 2, 0.2, 4, 0.4, 6, 0.6])


def test_the_kl_counts_where_the_target_is_met_and_not_at_the_next_check(monkeypatch):
    within, past = scripted_heat(monkeypatch, {"trimtab": 0.1, "TRL": 0.09}, 0.5, kl_a_step=0.19 * KL_BUDGET)
    assert within.checks[-1].kl > KL_BUDGET
    assert (within.steps, past.steps) == (pytest.approx(5), math.inf)


def test_products_are_counted_in_both_passes():
    layer = torch.nn.Linear(5, 7)
    with Products() as products:
        layer(torch.ones(3, 5, requires_grad=True)).sum().backward()
    assert products.operations == 3 * 2 * 3 * 5 * 7


@pytest.mark.parametrize("name", WORKLOADS)
def test_trimtab_takes_the_steps_of_every_workload(models, tmp_path, name):
    rng, steps, model = random.Random(0), [], models()
    texts = [[rng.randrange(2, 300) for _ in range(5)] for _ in range(48)]
    rows, helper = (
        [{"prompt": letter, "result": 1} for letter in "abcdefgh"],
        {"distill": model, "ppo": tmp_path}.get(name),
    )
    if name == "sft":
        rows = [Demonstration(ids, [False] + [True] * 4) for ids in texts]
    elif name in ("reward", "dpo"):
        rows = [{"ids": pair} for pair in zip(texts[::3], texts[1::3], texts[2::3], strict=True)]
    elif name == "agent":
        write_recipe("agent", tmp_path)
        model, helper = save_agent(tmp_path / "model"), tmp_path / "tools.py"
    elif name == "ppo":
        RewardModel.new(model, "{prompt}", "fp32", 0).save(tmp_path)
    rows = rows[: 2 * WORKLOADS[name].batch_size]
    run = Run(replace(WORKLOADS[name], steps=2, new_tokens=4), Task(model, rows, [], helper), 0, False, None)
    ours.train(run, SimpleNamespace(start=lambda model: None, count_step=lambda: steps.append(1)))
    assert len(steps) == 2


def test_a_part_of_gpu_check_that_fails_or_hangs_hides_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "RESERVED_SECONDS", 2)
    parts = {"broken": "absent_module", "hung": "timeit -n9999999999 1+1", "well": "calendar 2027 1"}
    assert not gpu_check.check(parts, file := tmp_path / "report.md", seconds=6)
    for words in ("broken | FAILED", "No module named", "hung | FAILED", "out of time", "well | passed", "January"):
        assert words in file.read_text()
    assert gpu_check.check({"well": parts["well"]}, file, seconds=60)
