"""Compare the policy-gradient settings on a small task, with several seeds, for the same number of sampled responses.

A tiny chat model has half learned to name the largest of four digits, after thinking for a random while. The length
limit cuts some answers. The checker takes the last digit, as a lenient one would, even from an answer that was cut.
"""

import random
import re
import tempfile
import time
from pathlib import Path
from statistics import fmean, stdev

from tests.rollouts.agents import save_agent
from trimtab.config.core import Generation, SFTSettings
from trimtab.config.sizing import Workload
from trimtab.data.messages import as_turns
from trimtab.data.turns import encode_response
from trimtab.methods.base import Task
from trimtab.methods.grpo import GRPOSettings
from trimtab.methods.sft import SFT
from trimtab.models.policy_files import base_policy, save_policy
from trimtab.sampling.sampler import sample
from trimtab.scorers.base import from_function
from trimtab.training.loop import train
from trimtab.training.randomness import generator

SEEDS, RESPONSES, BATCH, LIMIT = range(8), 1920, 32, 8
FOUR_UPDATES = {"minibatches": 4}
VARIANTS = [
    {},
    {"scale_rewards": "batch"},
    {"scale_rewards": "none"},
    {"refills": 0},
    {"refills": 3},
    {"cut_off": "keep"},
    {"cut_off": "mask"},
    FOUR_UPDATES,
    FOUR_UPDATES | {"clip_high": 0.28},
    FOUR_UPDATES | {"loss": "gspo"},
    FOUR_UPDATES | {"loss": "cispo"},
]


def questions(seed, count):
    rng = random.Random(seed)
    return [as_turns("".join(rng.choices("0123456789", k=4))) for _ in range(count)]


def is_right(prompts, responses):
    pairs = zip(prompts, responses, strict=True)
    return [float(re.findall(r"\d", text)[-1:] == [max(prompt[0]["content"])]) for prompt, text in pairs]


def half_taught(folder):
    rng, corpus = random.Random(0), ["user\n", "assistant\n"] * 2
    policy = base_policy(save_agent(folder / "random", corpus), "{prompt}", Generation(max_new_tokens=LIMIT), "fp32")
    rows = []
    for prompt in questions("shown", 2000):
        digits = prompt[0]["content"]
        answer = max(digits) if rng.random() < 0.1 else rng.choice(digits)
        rows.append(encode_response(policy.codec, prompt, "." * rng.randrange(7) + answer + "!" * rng.randrange(4)))
    train(SFT(policy, rows, rows[:8], SFTSettings(learning_rate=0.01, batch_size=32, epochs=3), 0), 0, lambda _: None)
    save_policy(policy, folder / "taught")
    return folder / "taught"


def success(policy):
    """Return the share of fresh prompts whose answer is both whole and right."""
    asked = questions("held out", 512)
    samples = sample(policy, list(map(policy.codec.prompt, asked)), generator(0))
    return fmean(
        right * (end == "finished") for right, end in zip(is_right(asked, samples.texts), samples.endings, strict=True)
    )


def tuned(folder, variant, seed):
    policy, scored = base_policy(folder, "{prompt}", Generation(max_new_tokens=LIMIT), "fp32"), []
    given = {"steps": RESPONSES // BATCH, "batch_size": BATCH, "learning_rate": 1e-3, "schedule": "constant"} | variant
    choices = GRPOSettings(**given).choices(Workload(parameters=1, rows=1024))
    settings = GRPOSettings(**{name: choice.value for name, choice in choices.items()} | given)
    reward = from_function(lambda prompts, responses: scored.extend(responses) or is_right(prompts, responses))
    learner = settings.build(Task(policy, list(map(policy.codec.prompt, questions(seed, 1024))), reward, seed))
    learner.is_done = lambda: len(scored) >= RESPONSES  # refills count too
    train(learner, seed, lambda event: None)
    return policy


def main():
    with tempfile.TemporaryDirectory() as root:
        folder = half_taught(Path(root))
        print(f"At the start: {success(base_policy(folder, '{prompt}', Generation(max_new_tokens=LIMIT), 'fp32')):.2f}")
        print("| Settings | Whole and right | Seconds |\n| --- | --- | --- |")
        for variant in VARIANTS:
            started = time.process_time()
            shares = [success(tuned(folder, variant, seed)) for seed in SEEDS]
            name = ", ".join(f"`{key}: {value}`" for key, value in variant.items()) or "The defaults"
            seconds, error = (time.process_time() - started) / len(SEEDS), stdev(shares) / len(SEEDS) ** 0.5
            print(f"| {name} | {fmean(shares):.2f} ± {error:.2f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
