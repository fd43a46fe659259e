"""distilgpt2's tasks. PPO starts from a policy that ends its reviews, and a reward model, and both sides get them."""

import random

import torch
from transformers import AutoTokenizer

from benchmarks.models import POLICY, download
from benchmarks.versus.ours import comparisons, new_policy
from benchmarks.versus.reviews import POLICY_PROMPT_TOKENS, Reviews
from benchmarks.versus.workloads import Task
from trimtab.config.core import RewardSettings, SFTSettings
from trimtab.data.turns import Demonstration
from trimtab.methods.reward_modelling import Comparisons, RewardModelling
from trimtab.methods.sft import SFT
from trimtab.models.reward import RewardModel
from trimtab.training.loop import train

PAIRS, SHORT_REVIEWS, SHORT_TOKENS = 480, 480, 20


def reward(workload, data, folder):
    reviews = Reviews(data / "reviews", AutoTokenizer.from_pretrained(model := download(POLICY)))
    rows, held_out = ([{"ids": pair} for pair in pairs] for pairs in reviews.pairs())
    return Task(model, random.Random(0).sample(rows, workload.steps * workload.batch_size), held_out)


def ppo(workload, data, folder):
    reviews = Reviews(data / "reviews", AutoTokenizer.from_pretrained(model := download(POLICY)))
    pairs = reviews.pairs(POLICY_PROMPT_TOKENS)[0]
    make_policy(model, pairs, reviews.end, folder / "policy")
    make_reward_model(model, pairs[:PAIRS], reviews.end, folder / "reward")
    rows = ([{"prompt": reviews.tokenizer.decode(ids), "ids": ids} for ids in each] for each in reviews.prompts())
    return Task(folder / "policy", *rows, folder / "reward")


def make_policy(model, pairs, end, folder):
    """It learns short reviews, good and bad, so that nearly all its responses end within the limit."""
    short = [(prompt, ids) for prompt, *responses in pairs for ids in responses if len(ids) <= SHORT_TOKENS]
    rows = [
        Demonstration(prompt + ids + end, [False] * len(prompt) + [True] * len(ids + end))
        for prompt, ids in short[:SHORT_REVIEWS]
    ]
    policy = new_policy(model, "auto")
    train(
        SFT(policy, rows, rows[:1], SFTSettings(learning_rate=2e-4, batch_size=16, epochs=1), seed=0),
        0,
        lambda event: None,
    )
    policy.lm.save_pretrained(folder)
    policy.codec.tokenizer.save_pretrained(folder)


def make_reward_model(model, pairs, end, folder):
    """TRL's PPO scores a response at its end token, and all else scores the token before. So it learns both."""
    rows = [(prompt, good + end * (n % 2), bad + end * (n % 2)) for n, (prompt, good, bad) in enumerate(pairs)]
    rows = [{"ids": row} for row in rows]
    network = RewardModel.new(model, "{prompt}", "auto", seed=0)
    train(
        RewardModelling(network, comparisons(rows), RewardSettings(epochs=1, learning_rate=1e-4, batch_size=8)),
        0,
        lambda event: None,
    )
    # TRL does not normalise rewards, so the model itself gets a mean of 0 and a deviation of 1.
    scores = network.read(Comparisons(comparisons(rows[:64])).branches())
    with torch.no_grad():
        network.head.weight /= scores.std()
        direction = network.head.weight[0]
        network.backbone.ln_f.bias -= direction * scores.mean() / scores.std() / direction.square().sum()
    network.save(folder)
