"""What each side's model learned, measured by the same code on held-out rows."""

from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification

from benchmarks.versus.task import NEW_TOKENS, SAMPLES
from trimtab.config.core import Generation
from trimtab.data.codec import Codec
from trimtab.methods.rollouts import Environment
from trimtab.models.loading import load_model
from trimtab.models.packing import Branch
from trimtab.models.policy_files import base_policy
from trimtab.models.reward import RewardModel
from trimtab.scorers.neural import CausalScorer
from trimtab.training.randomness import generator


def accuracy(folder, pairs):
    model = RewardModel(load_model(AutoModelForSequenceClassification, folder), Codec.load(folder))
    branches = [Branch(prompt, tail, 1) for prompt, *tails in pairs for tail in tails]
    chosen, rejected = CausalScorer(model).model.read(branches).view(-1, 2).T
    return f"accuracy {(chosen > rejected).float().mean():.2f}"


class Referee:
    """The reward is in standard deviations of the base model's, above its mean."""

    def __init__(self, model, reward_model, prompts):
        base = self._policy(model)
        self.prompts = [base.codec.prompt(text) for text in prompts for _ in range(SAMPLES // 2)]
        self.environment = Environment(base, CausalScorer(RewardModel.load(Path(reward_model))))
        self.spread, self.mean = torch.std_mean(self._roll_out(base).rewards)

    def __call__(self, folder):
        rollouts = self._roll_out(self._policy(folder))
        gains = (rollouts.rewards - self.mean) / self.spread
        error, summary = gains.std() / len(gains) ** 0.5, rollouts.summary()
        return f"reward {gains.mean():+.2f} ± {error:.2f}, KL {summary['kl']:.1f}, {summary['length']:.0f} tokens"

    def _roll_out(self, policy):
        return self.environment.roll_out(policy, self.prompts, generator("referee"))

    def _policy(self, folder):
        return base_policy(folder, "{prompt}", Generation(max_new_tokens=NEW_TOKENS), "auto")
