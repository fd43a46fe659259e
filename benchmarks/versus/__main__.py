"""Races trimtab and TRL to each workload's target, prints a table and draws quality against seconds."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.models import POLICY, download
from benchmarks.versus import referee, summary
from benchmarks.versus.race import Side, race
from benchmarks.versus.reviews import Reviews
from benchmarks.versus.start import make_start
from benchmarks.versus.workloads import WORKLOADS, Run
from trimtab.models.hardware import best_device, uses_bf16

# Both sides get huge pages, which the `trimtab` command would turn on for itself.
ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}


def results_of(workload, sides, model, reviews, folder):
    read, kind = {
        "reward": (reviews.pairs, referee.RewardLoss),
        "sft": (reviews.texts, referee.TokenLoss),
        "dpo": (reviews.pairs, referee.DPOLoss),
    }.get(workload.name, (reviews.prompts, referee.PositiveShare))
    (rows, held_out), reward_model = read(), None
    if kind is referee.PositiveShare:
        model, reward_model = make_start(model, reviews, folder)
    bf16, weights = uses_bf16("auto", best_device()), folder / "weights.pt"
    run = Run(workload, model, reward_model, rows, workload.rates[0], 0, workload.most_steps, bf16, weights)
    return race(sides, run, kind(model, held_out))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trl", help="the folder that TRL is installed in")
    parser.add_argument("reviews", type=Path, help="the folder of the data")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--output", type=Path, default=Path("build/versus"), help="it keeps other workloads' results")
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    sides, model = [Side("trimtab", "ours"), Side("TRL", "peer", options.trl)], download(POLICY)
    reviews = Reviews(options.reviews, AutoTokenizer.from_pretrained(model))
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads:
            results = []
            for result in results_of(WORKLOADS[name], sides, model, reviews, Path(folder)):
                print(name, result, file=sys.stderr, flush=True)
                results.append(result)
            summary.save(results, options.output / f"{name}.json")
    races = summary.load(options.output)
    print(summary.table(races))
    summary.chart(races).savefig(options.output / "time-to-quality.png", dpi=130)


if __name__ == "__main__":
    main()
