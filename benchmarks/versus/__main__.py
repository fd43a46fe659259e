"""Races trimtab and TRL on each workload, prints a table and draws quality against seconds."""

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.versus import referee, review_tasks, summary, tasks
from benchmarks.versus.race import Side, heat, share_of_ceiling
from benchmarks.versus.workloads import WORKLOADS, Run
from trimtab.cli import TORCH_ENVIRONMENT
from trimtab.models.hardware import best_device, uses_bf16

# Both sides get what the `trimtab` command would set for itself.
ENVIRONMENT = TORCH_ENVIRONMENT | {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}
TASKS_AND_REFEREES = {
    "sft": (tasks.sft, referee.TokenLoss),
    "dpo": (tasks.dpo, referee.DPOLoss),
    "grpo": (tasks.grpo, referee.MeanReward),
    "agent": (tasks.agent, referee.MeanReward),
    "distill": (tasks.distill, referee.TeacherKL),
    "reward": (review_tasks.reward, referee.RewardLoss),
    "ppo": (review_tasks.ppo, referee.PositiveShare),
}


def results_of(workload, options, folder):
    make_task, kind = TASKS_AND_REFEREES[workload.name]
    task, bf16 = make_task(workload, options.data, folder), uses_bf16("auto", best_device())
    sides, judge = ([Side("trimtab", "ours"), Side("TRL", "peer", options.trl)], kind(workload, task))
    start = judge.quality()
    for seed in options.seeds:
        run = Run(workload, task, seed, bf16, folder / "weights.pt")
        ours, theirs = heat(sides, run, judge, start)
        if seed == options.seeds[0]:
            ours.share_of_ceiling = share_of_ceiling(sides[0], run, ours)
        yield from (ours, theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trl", help="the folder that TRL is installed in")
    parser.add_argument("data", type=Path, help="the folder of the data")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="fewer are enough to time a step, but not to compare quality")
    parser.add_argument("--output", type=Path, default=Path("build/versus"), help="it keeps other runs' results")
    options = parser.parse_args()
    for name in options.workloads:
        if (options.steps or 0) % (spacing := WORKLOADS[name].steps_between_checks):
            parser.error(f"{name} is checked every {spacing} steps, so --steps must be a multiple of that.")
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads:
            workload = replace(WORKLOADS[name], steps=options.steps or WORKLOADS[name].steps)
            for result in results_of(workload, options, Path(folder)):
                print(name, result, file=sys.stderr, flush=True)
                summary.save(result, options.output / f"{name}.json")
    races = summary.load(options.output)
    print(summary.table(races))
    summary.chart(races).savefig(options.output / "time-to-quality.png", dpi=130)


if __name__ == "__main__":
    main()
