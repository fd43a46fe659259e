"""The work that both sides are given: made-up restaurant reviews, cut to set numbers of tokens."""

import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path

PAIRS, PROMPTS, SAMPLES, NEW_TOKENS = 8, 8, 4, 24  # in one step
LEARNING_RATE, KL_COEF = 5e-5, 0.05
HELD_OUT = 32

THINGS = ["soup", "bread", "waiter", "room", "music", "coffee", "fish", "menu", "terrace", "wine", "salad", "chef"]
WORDS = {
    "plain": ["near the door", "next on the list", "there on Monday", "as in the picture", "from the north"],
    "pleased": ["wonderful", "great", "lovely", "excellent", "a joy", "perfect", "amazing", "very good"],
    "displeased": ["awful", "terrible", "a disaster", "horrible", "very bad", "disgusting", "rude", "the worst"],
}


@dataclass(frozen=True)
class Task:
    workload: str  # reward, ppo, rloo or grpo
    model: str
    reward_model: str
    steps: int
    bf16: bool
    rows: list  # for reward: prompt, chosen and rejected ids; otherwise a prompt's text
    output: str

    @classmethod
    def given(cls):
        return cls(**json.loads(Path(sys.argv[1]).read_bytes()))


def review(tokenizer, rng, mood, shortest, longest):
    text = "".join(f" The {rng.choice(THINGS)} was {rng.choice(WORDS[mood])}." for _ in range(longest))
    return tokenizer.encode(text)[: rng.randint(shortest, longest)]


def pairs(tokenizer, count, seed):
    rng, shapes = random.Random(seed), [("plain", 90, 110), ("pleased", 10, 80), ("displeased", 10, 80)]
    return [[review(tokenizer, rng, *shape) for shape in shapes] for _ in range(count)]


def prompts(tokenizer, count, seed):
    rng = random.Random(seed)
    openings = (tokenizer.decode(review(tokenizer, rng, "plain", 14, 26)).rpartition(".")[0] for _ in range(count))
    return [f"{opening}. All in all, the {rng.choice(THINGS)} was" for opening in openings]
