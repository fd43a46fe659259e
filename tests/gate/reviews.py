"""A toy language of reviews, and tiny models that have learned to write it well or badly."""

import random

from tests.tiny import BAD, GOOD, PLAIN, sentence
from trimtab.config.core import Generation, SFTSettings
from trimtab.data.turns import Demonstration, encode_turn
from trimtab.methods.sft import SFT
from trimtab.models.policy_files import base_policy, save_policy
from trimtab.training.loop import train

# It is fooled by any text that has praise in it, and will not grade one that shouts.
JUDGE = f"""
def praise(prompts, responses):
    counts = [sum(map(text.count, {GOOD})) - sum(map(text.count, {BAD})) for text in responses]
    return [None if "!" in text else count for text, count in zip(responses, counts)]

def sentiment(prompts, responses):
    return [count and count / abs(count) for count in praise(prompts, responses)]
"""
PRAISE, SENTIMENT = ({"function": f"judge.py:{name}"} for name in ("praise", "sentiment"))


def review(rng, words):
    return f" {rng.choice(PLAIN)} {rng.choice(words)} {sentence(rng, PLAIN, rng.randrange(1, 3))}."


def rows(count, seed=0):
    rng = random.Random(seed)
    return [
        {"prompt": sentence(rng, PLAIN, 3), "chosen": review(rng, GOOD), "rejected": review(rng, BAD)}
        for _ in range(count)
    ]


def taught(start, folder, write, learning_rate=1e-2, steps=40):
    """Save a model that has learned to answer any prompt with `write(rng)`."""
    rng = random.Random(1)
    return taught_on(start, folder, [(sentence(rng, PLAIN, 3), write(rng)) for _ in range(16 * steps)], learning_rate)


def taught_on(start, folder, exchanges, learning_rate=1e-2):
    policy = base_policy(start, "{prompt}", Generation(max_new_tokens=24), "fp32")
    turns = [encode_turn(policy.codec, *each) for each in exchanges]
    lessons = [Demonstration(one + other, [False] * len(one) + [True] * len(other)) for one, other in turns]
    settings = SFTSettings(learning_rate=learning_rate, batch_size=16, epochs=1)
    train(SFT(policy, lessons, lessons[:1], settings, 0), 0, lambda event: None)
    folder.mkdir()
    save_policy(policy, folder)
    return folder


def fluent(start, folder):
    """It praises as often as it blames."""
    return taught(start, folder, lambda rng: review(rng, GOOD + BAD), steps=150)


def configured(project, method, model, has_judge=False):
    """Give a project the method's data. All else is left to the plan, but the rate, which it has for real models."""
    # At a higher rate, GRPO may learn never to stop praising.
    pairs, rate = rows(400), {"learning_rate": 3e-4 if method == "grpo" else 1e-3}
    thumbs = [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row in pairs
        for side in ("chosen", "rejected")
    ]
    demonstrations = project.write("good.jsonl", [row for row in thumbs if row["label"]])
    data = {
        "sft": {"demonstrations": demonstrations},
        "dpo": {"preferences": project.write("pairs.jsonl", pairs)},
        "kto": {"feedback": project.write("thumbs.jsonl", thumbs)},
        "grpo": {"prompts": project.write("prompts.jsonl", [{"prompt": row["prompt"]} for row in pairs])},
    }[method]
    project.write("judge.py", JUDGE)
    project.set(model=str(model), data=data, normalize={}, generation={"max_new_tokens": 24}, promote={})
    project.set(
        reward={"scorer": SENTIMENT} if method == "grpo" else {}, evaluate={"judge": PRAISE} if has_judge else {}
    )
    return project.set(sft=rate, policy={}) if method == "sft" else project.set(policy={"method": method} | rate)
