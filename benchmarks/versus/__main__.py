"""Runs the two sides in turns, one step each, and prints a table."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median

import torch
from transformers import AutoTokenizer
from transformers.utils import logging

from benchmarks.timing import seconds
from benchmarks.versus import task as work
from benchmarks.versus.quality import Referee, accuracy
from trimtab.models.hardware import best_device, uses_bf16
from trimtab.models.memory import Size
from trimtab.store import hub

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
WORKLOADS = ["reward", "ppo", "rloo", "grpo"]  # the first makes the others' reward model
ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}


class Side:
    def __init__(self, python, module, task):
        self.output, self.laps, self.log = task.output, [], Path(f"{task.output}.log")
        (file := Path(f"{task.output}.json")).write_text(json.dumps(asdict(task)))
        command, pipes = [python, "-m", f"benchmarks.versus.{module}", file], subprocess.PIPE
        with self.log.open("w") as log:
            options = {"stdin": pipes, "stdout": pipes, "stderr": log, "env": os.environ | ENVIRONMENT}
            self.process = subprocess.Popen(command, text=True, **options)

    def report(self):
        return json.loads(self.process.stdout.readline() or sys.exit(self.log.read_text()))

    def step(self):
        print(file=self.process.stdin, flush=True)
        self.laps.append(self.report())

    def finish(self):
        self.process.communicate()
        if self.process.returncode:
            sys.exit(self.log.read_text())

    def phases(self):
        """Without the first step, which warms up."""
        return [lap["phases"] for lap in self.laps[1:]]

    def times(self):
        return [sum(phases.values()) for phases in self.phases()]


def race(task, peer_python):
    ours = Side(sys.executable, "ours", replace(task, output=f"{task.output}-ours"))
    peer = Side(peer_python, "peer", replace(task, output=f"{task.output}-peer"))
    for action in (Side.report, *[Side.step] * task.steps, Side.finish):
        action(ours)
        action(peer)
    return {"trimtab": ours, "TRL": peer}


def ceiling(bf16):
    """Operations a second, in a large matrix product."""
    size = 8192 if torch.cuda.is_available() else 2048
    matrix = torch.randn(size, size, device=best_device(), dtype=torch.bfloat16 if bf16 else torch.float32)
    return 2 * size**3 / min(seconds(lambda: matrix @ matrix) for _ in range(20))


def needed_operations(task, tokenizer):
    """The matrix products that a step cannot do without. A backward pass costs two forward ones."""
    size = Size.of(task.model)
    trunk = 2 * size.matrices
    if task.workload == "reward":
        return 3 * trunk * work.PAIRS * fmean(sum(map(len, row)) for row in task.rows)
    responses = work.PROMPTS * work.SAMPLES * work.NEW_TOKENS
    tokens = responses + work.PROMPTS * fmean(len(tokenizer.encode(text)) for text in task.rows)
    policy_pass = trunk * tokens + 2 * size.vocabulary * size.width * responses
    return 5 * policy_pass + trunk * tokens  # sampling, the reference, an update; and the reward model


def show(title, sides, quality, fastest_step):
    ratios = [theirs / own for own, theirs in zip(*(side.times() for side in sides.values()), strict=True)]
    first = [title, f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"]
    for name, side in sides.items():
        phases = " / ".join(f"{median(lap[phase] for lap in side.phases()):.1f}" for phase in side.phases()[0])
        cells = [name, phases, f"{fastest_step / median(side.times()):.0%}", f"{side.laps[-1]['peak'] / 1e9:.1f}"]
        print("|", " | ".join([*first, *cells, quality(side.output)]), "|", flush=True)
        first = ["", ""]


def compare(name, options, folder):
    model, bf16 = (
        str(hub.download_model(name, hub.model_revision(name), "*.safetensors")),
        uses_bf16("auto", best_device()),
    )
    tokenizer, top_speed, referee = AutoTokenizer.from_pretrained(model), ceiling(bf16), None
    print(f"\n{name}, {options.steps} steps, {'bf16' if bf16 else 'fp32'}, ceiling {top_speed / 1e9:.0f} GFLOP/s\n")
    print(
        "| Workload | Ratio | Side | Sample / score / update, s | Of ceiling | Peak GB | Quality |\n"
        + "| --- " * 7
        + "|"
    )
    for workload in WORKLOADS:
        make, count = (work.pairs, work.PAIRS) if workload == "reward" else (work.prompts, work.PROMPTS)
        rows, held_out = make(tokenizer, count * options.steps, seed=0), make(tokenizer, work.HELD_OUT, seed=1)
        task = work.Task(workload, model, f"{folder}/reward-ours", options.steps, bf16, rows, f"{folder}/{workload}")
        sides = race(task, options.ppo_python if workload == "ppo" else options.trl_python)
        if workload != "reward":
            referee = referee or Referee(model, task.reward_model, held_out)
        show(
            workload,
            sides,
            referee or partial(accuracy, pairs=held_out),
            needed_operations(task, tokenizer) / top_speed,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trl_python")
    parser.add_argument("ppo_python", help="with the last TRL that has PPO")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    logging.disable_progress_bar()
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, options, folder)


if __name__ == "__main__":
    main()
