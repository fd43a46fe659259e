"""The workloads' rows, as token ids, from a folder of reviews. docs/figures.md gives its format.

The reviews' own prompts have three words, where a real prompt is mostly longer than its response. So other reviews
come before each prompt, as they would on a page.
"""

import random
from pathlib import Path

from benchmarks.versus.tasks import rows_of

PAIR_PROMPT_TOKENS, POLICY_PROMPT_TOKENS = (90, 110), (16, 32)
HELD_OUT = 128


class Reviews:
    def __init__(self, folder: Path, tokenizer):
        self.folder, self.tokenizer, self.end = folder, tokenizer, [tokenizer.eos_token_id]
        self.whole = [row["text"] for row in self._read("texts")]

    def pairs(self, prompt_tokens=PAIR_PROMPT_TOKENS):
        def encode(row):
            responses = (self.tokenizer.encode(row[side]) for side in ("chosen", "rejected"))
            return self._page(row, prompt_tokens), *responses

        held_out = random.Random(0).sample(self._read("preferences.dev"), HELD_OUT)
        return [encode(row) for row in self._read("preferences.train")], [encode(row) for row in held_out]

    def prompts(self):
        rows = [self._page(row, POLICY_PROMPT_TOKENS) for row in self._read("prompts")]
        return rows[:-HELD_OUT], rows[-HELD_OUT:]

    def _page(self, row, tokens):
        rng, opening = random.Random(repr(row)), row["prompt"]
        earlier = " ".join(rng.sample(self.whole, 16))
        return self.tokenizer.encode(f"{earlier}\nReview: {opening}")[-rng.randint(*tokens) :]

    def _read(self, name):
        return rows_of(self.folder / f"{name}.jsonl")
