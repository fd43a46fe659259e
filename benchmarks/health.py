"""How often the health checks refuse a sound model, on its real responses drawn again and again.

Each model answers every prompt several times, once. A night then draws prompts, and a response to each for every model.
Each model meets itself, and every model that is named before it. The data's responses are the chosen ones of pairs.
"""

import argparse
import json
from itertools import combinations_with_replacement
from pathlib import Path

import torch

from trimtab import load
from trimtab.config.core import Generation
from trimtab.data.content import Prompt, as_message
from trimtab.data.examples import Example
from trimtab.evaluation.health import Health, Readings, faults_in, symptoms
from trimtab.evaluation.likelihood import text_loss
from trimtab.sampling.sampler import sample, sampling_as
from trimtab.training.randomness import generator

REPEATS, MAX_LENGTH = 4, 512  # responses to each prompt; tokens that are read at once


class Pool:
    """One model's responses: `REPEATS` sampled ones to each prompt, and then a greedy one."""

    def __init__(self, model: str, examples: list[Example], tokens: int) -> None:
        policy, self.examples = load(model).policy, examples
        prompts, self.codec = [policy.codec.prompt(each.prompt) for each in examples], policy.codec
        self.texts, self.cut_off = [], []
        for repeat, temperature in enumerate([1] * REPEATS + [0]):
            with sampling_as(policy, Generation(max_new_tokens=tokens, temperature=temperature)):
                samples = sample(policy, prompts, generator(model, repeat))
            self.texts.append(samples.texts)
            self.cut_off.append([ending == "cut off" for ending in samples.endings])
        self.loss = text_loss(policy, examples, MAX_LENGTH)

    def readings(self, rows: list[int], repeats: list[int]) -> Readings:
        def of(cells: list[tuple[int, int]]) -> Readings:
            texts, cut_off = ([table[repeat][row] for repeat, row in cells] for table in (self.texts, self.cut_off))
            return symptoms([self.examples[row].prompt for _, row in cells], texts, cut_off)

        greedy = {f"greedy/{name}": values for name, values in of([(REPEATS, row) for row in rows]).items()}
        loss = {"text_loss": self.loss.rows[rows], "guessing": torch.tensor([self.loss.guessing])}
        return of([(repeat, row) for row in rows for repeat in repeats]) | greedy | loss


def is_refused(ours: Pool, theirs: Pool, count: int, tokens: int, night: int) -> bool:
    rng = generator("night", night)
    rows = torch.randperm(len(ours.examples), generator=rng)[:count].tolist()
    own, rivals = (half.tolist() for half in torch.randperm(REPEATS, generator=rng).chunk(2))
    examples = [ours.examples[row] for row in rows]
    prompts = [Prompt(each.prompt, []) for each in examples for _ in own]
    health = Health(prompts, examples, ours.codec, Generation(max_new_tokens=tokens), MAX_LENGTH)
    return bool(faults_in(health.signs(ours.readings(rows, own), {"the rival": theirs.readings(rows, rivals)})))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="JSON Lines with `prompt` and `chosen`")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--prompts", type=int, default=96, help="in the pool")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--nights", type=int, default=200, help="for each size of gate")
    options = parser.parse_args()
    rows = {repr(row["prompt"]): row for row in map(json.loads, options.pairs.read_text().splitlines())}
    chosen = [(row["prompt"], row["chosen"]) for row in rows.values()][: options.prompts]
    examples = [
        Example(prompt, as_message(good if isinstance(good, str) else good[-1])["content"], key)
        for key, (prompt, good) in enumerate(chosen)
    ]
    pools, sizes = {model: Pool(model, examples, options.tokens) for model in options.models}, (8, 16, 48)
    print(f"| Model | Rival | {' | '.join(f'{size} prompts' for size in sizes)} |\n{'| --- ' * (2 + len(sizes))}|")
    for theirs, ours in combinations_with_replacement(pools, 2):
        refused = [
            sum(is_refused(pools[ours], pools[theirs], size, options.tokens, night) for night in range(options.nights))
            for size in sizes
        ]
        print(f"| {ours} | {theirs} | {' | '.join(f'{count} of {options.nights}' for count in refused)} |")


if __name__ == "__main__":
    main()
