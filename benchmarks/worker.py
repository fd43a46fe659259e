"""Time a call to a reward function in its worker, beside the same call in this process."""

import tempfile
import timeit
from functools import partial
from pathlib import Path
from statistics import median

from trimtab.scorers.base import Completions
from trimtab.scorers.calling import Reference
from trimtab.worker import Worker

BATCHES = ((8, 32), (64, 128), (512, 512))  # responses, and the tokens in each


def batch_of(rows, tokens):
    prompts, responses = ([f"word{row} " * length for row in range(rows)] for length in (32, tokens))
    ids = [list(range(row, row + tokens)) for row in range(rows)]
    return Completions(prompts, responses, ids, [True] * rows, [{"answer": row} for row in range(rows)])


def milliseconds(call):
    return 1000 * median(timeit.repeat(call, number=1, repeat=200))


def main():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rewards.py")
        file.write_text("def score(completions, answer, **kwargs): return [len(text) for text in completions]")
        worker, function = Worker(), Reference("rewards.py:score", file, (), "{prompt}")
        print("| Responses | Tokens in each | In the worker, ms | Directly, ms |\n| --- | --- | --- | --- |")
        for rows, tokens in BATCHES:
            call = partial(function.score, batch_of(rows, tokens))
            print(f"| {rows} | {tokens} | {milliseconds(partial(worker.call, call)):.2f} | {milliseconds(call):.2f} |")


if __name__ == "__main__":
    main()
