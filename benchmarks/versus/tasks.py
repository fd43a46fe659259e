"""The chat model's tasks. docs/figures.md says where their rows come from."""

import json
import random
import re
from pathlib import Path

from benchmarks.models import CHAT, TEACHER, download
from benchmarks.versus.ours import new_policy, settings_of
from benchmarks.versus.workloads import Task
from trimtab.config.core import SFTSettings
from trimtab.data.codec import Codec
from trimtab.data.tool_calls import CallReader
from trimtab.data.turns import encode_dialogue, encode_turn
from trimtab.methods.sft import SFT
from trimtab.operations.recipes import REQUESTS, TOPICS, write_recipe
from trimtab.training.loop import train

LONGEST, HELD_OUT = 384, 32


def rows_of(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def asked(text: str) -> list[dict]:
    return [{"role": "user", "content": text}]


def split(model: Path, rows: list, count: int, helper: Path | None = None) -> Task:
    """Both sides read each of the same `count` rows once, in an order of their own."""
    chosen = random.Random(0).sample(rows, count + HELD_OUT)
    return Task(model, chosen[:count], chosen[count:], helper)


def short_pairs(file: Path, codec: Codec) -> list[dict]:
    """One for each prompt, with the tokens of its prompt and of both answers."""
    pairs = {}
    for row in rows_of(file):
        good, bad = (encode_turn(codec, row["prompt"], row[side][0]) for side in ("chosen", "rejected"))
        if max(len(prompt + answer) for prompt, answer in (good, bad)) <= LONGEST:
            pairs.setdefault(repr(row["prompt"]), row | {"ids": (*good, bad[1])})
    return list(pairs.values())


def sft(workload, data, folder):
    codec = Codec.load(model := download(CHAT))
    pairs = short_pairs(data / "chat/preferences.jsonl", codec)
    rows = [encode_dialogue(codec, row["prompt"], row["chosen"][0])[0] for row in pairs]
    return split(model, rows, workload.steps * workload.batch_size)


def dpo(workload, data, folder):
    pairs = short_pairs(data / "chat/preferences.jsonl", Codec.load(model := download(CHAT)))
    return split(model, pairs, workload.steps * workload.batch_size)


def grpo(workload, data, folder, helper=None):
    rows = [{"prompt": asked(text.format(topic))} for text in REQUESTS for topic in TOPICS]
    return split(download(CHAT), rows, workload.steps * workload.batch_size // workload.group, helper)


def distill(workload, data, folder):
    return grpo(workload, data, folder, download(TEACHER))


def agent(workload, data, folder):
    """Both sides start from the recipe's model after its SFT, with a tokenizer that says how to read a call."""
    recipe, model = folder / "recipe", folder / "agent"
    write_recipe("agent", recipe)
    policy = new_policy(download(CHAT), "auto")
    tokenizer = policy.codec.tokenizer
    tokenizer.chat_template = (recipe / "chatml-tools.jinja").read_text()
    rows = []
    for row in rows_of(recipe / "demonstrations.jsonl"):
        first, *between, last = row["messages"]
        rows += encode_dialogue(policy.codec, [first | {"tools": row["tools"]}, *between], last)
    settings = settings_of(SFTSettings(epochs=3, learning_rate=3e-4), policy.lm, rows)
    train(SFT(policy, rows, rows[:1], settings, seed=0), 0, lambda event: None)
    template = CallReader(policy.codec).derived_template | {"start_anchor": "<|im_start|>assistant\n"}
    template["fields"]["content"] |= {"close_pattern": re.escape(tokenizer.eos_token)}
    tokenizer.response_template = template | {"defaults": {"role": "assistant"}}
    policy.make_plain()
    policy.lm.save_pretrained(model)
    tokenizer.save_pretrained(model)
    rows = [row | {"prompt": asked(row["prompt"])} for row in rows_of(recipe / "problems.jsonl")]
    return split(model, rows, workload.steps * workload.batch_size // workload.group, recipe / "tools.py")
