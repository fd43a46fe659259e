"""Tunes with the plan's learning rate, a third of it and three times it, and compares what each gains.

Each run is appended to the results file as it ends, so a benchmark that was stopped goes on where it was.
"""

import argparse
import json
import random
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import fmean

import trimtab
from benchmarks.models import download
from trimtab.config import sizing
from trimtab.models.loading import load_skeleton
from trimtab.scorers.final_answer import matches_exactly

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
ROWS, SUMS, FACTORS = 340, 128, (1 / 3, 1, 3)


def first_rows(file, columns):
    rows = map(json.loads, file.read_bytes().splitlines()[:ROWS])
    return [{name: row[name] for name in columns} for row in rows]


def sft(model, reviews, **settings):
    """Return the fall in held-out loss."""
    metrics = trimtab.tune(model, demonstrations=first_rows(reviews / "texts.jsonl", ["text"]), **settings).metrics
    return metrics["loss_base"] - metrics["loss"]


def dpo(model, reviews, **settings):
    """Return the held-out accuracy above chance."""
    pairs = first_rows(reviews / "preferences.train.jsonl", ["prompt", "chosen", "rejected"])
    return trimtab.tune(model, preferences=pairs, method="dpo", **settings).metrics["accuracy"] - 0.5


def grpo(model, _, **settings):
    """Return the rise in exact answers to held-out sums."""
    sums = [{"prompt": f"What is {a} + {b}?", "sum": a + b} for a, b in product(range(1, 21), repeat=2)]
    random.Random(0).shuffle(sums)
    short = {"max_new_tokens": 12}

    def right(tuned):
        responses = tuned.generate([row["prompt"] for row in sums[SUMS:]], **short)
        return fmean(matches_exactly(text, str(row["sum"])) for text, row in zip(responses, sums[SUMS:], strict=True))

    settings |= {"reward": {"answer": "sum"}, "method": "grpo", "generation": short, "normalize_samples": 0}
    return right(trimtab.tune(model, sums[:SUMS], **settings)) - right(trimtab.load(model))


TASKS = {
    "sft": (sft, SMALL, sizing.SUPERVISED, None),
    "sft-lora": (sft, SMALL, sizing.SUPERVISED, 16),
    "dpo": (dpo, SMALL, sizing.PREFERENCES, None),
    "dpo-lora": (dpo, SMALL, sizing.PREFERENCES, 16),
    "grpo": (grpo, SMALL, sizing.POLICY_GRADIENT, None),
    "grpo-lora": (grpo, SMALL, sizing.POLICY_GRADIENT, 16),
    "sft-360m": (sft, LARGER, sizing.SUPERVISED, None),
}


def rates_of(task):
    _, model, table, rank = TASKS[task]
    planned = table.at(load_skeleton(download(model)).num_parameters(), bool(rank))
    return [float(f"{planned * factor:.2g}") for factor in FACTORS]


def read_gains(file):
    """Return the gains by task and rate, and then by seed."""
    gains = defaultdict(dict)
    for run in map(json.loads, file.read_text().splitlines() if file.exists() else ()):
        gains[run["task"], run["rate"]][run["seed"]] = run["gain"]
    return gains


def table_row(task, gains):
    third, planned, triple = (list(gains[task, rate].values()) for rate in rates_of(task))
    ahead = max(fmean(third), fmean(triple)) / fmean(planned) - 1
    cells = (", ".join(f"{gain:.2f}" for gain in each) for each in (third, planned, triple))
    return f"| {task} | {rates_of(task)[1]:.0e} | {' | '.join(cells)} | {ahead:+.0%} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews", type=Path, help="the folder of the data")
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("build/rates.jsonl"))
    options = parser.parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for seed, task in product(range(options.seeds), options.tasks):
        learn, model, _, rank = TASKS[task]
        for rate in rates_of(task):
            if seed not in read_gains(options.output)[task, rate]:
                gain = learn(model, options.reviews, learning_rate=rate, lora_rank=rank, seed=seed)
                with options.output.open("a") as file:
                    print(json.dumps({"task": task, "rate": rate, "seed": seed, "gain": gain}), file=file)
    print("| Task | Rate | Gain at a third | At the rate | At three times | The better neighbour's lead |")
    print("| --- " * 6 + "|")
    print("\n".join(table_row(task, read_gains(options.output)) for task in options.tasks))


if __name__ == "__main__":
    main()
