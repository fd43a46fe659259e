"""Measures both sides' weights by the same code, on held-out rows."""

import torch
import torch.nn.functional as F

from benchmarks.models import SENTIMENT, download
from benchmarks.versus.ours import as_prompts, comparisons, demonstration, new_policy
from benchmarks.versus.workloads import DPO_BETA
from trimtab.methods.preference.learner import read_logprobs
from trimtab.methods.reward_modelling import Comparisons
from trimtab.methods.sft import row_losses
from trimtab.models.network import Network
from trimtab.models.reward import RewardModel
from trimtab.sampling.sampler import sample
from trimtab.scorers.base import Completions
from trimtab.scorers.neural import load_classifier
from trimtab.training.randomness import generator

POSITIVE = 1  # the judge's label


class Referee:
    network: Network

    def load(self, weights):
        self.network.transformer.load_state_dict(torch.load(weights, mmap=True))

    def quality(self):
        raise NotImplementedError

    def kl(self):
        """Return the KL from the starting model, for a method that has a budget of it."""
        return 0


class RewardLoss(Referee):
    def __init__(self, model, pairs):
        self.network = RewardModel.new(model, "{prompt}", "auto", seed=0)
        self.branches = Comparisons(comparisons(pairs)).branches()

    def quality(self):
        chosen, rejected = self.network.read(self.branches).view(-1, 2).T
        return -F.logsigmoid(chosen - rejected).mean().item()


class TokenLoss(Referee):
    def __init__(self, model, texts):
        self.network, self.rows = new_policy(model, "auto"), [demonstration(ids[:1], ids[1:]) for ids in texts]

    def quality(self):
        return row_losses(self.network, self.rows).mean().item()


class DPOLoss(Referee):
    def __init__(self, model, pairs):
        self.network, self.rows = new_policy(model, "auto"), comparisons(pairs)
        self.reference_logp = read_logprobs(self.network, self.rows, 2)

    def quality(self):
        chosen, rejected = (read_logprobs(self.network, self.rows, 2) - self.reference_logp).T
        return -F.logsigmoid(DPO_BETA * (chosen - rejected)).mean().item()


class PositiveShare(Referee):
    """The judge had no part in the reward. It reads each new review without those before it."""

    def __init__(self, model, prompts):
        self.network, self.judge = (
            new_policy(model, "auto"),
            load_classifier(download(SENTIMENT), POSITIVE, "{prompt}", "auto"),
        )
        self.reference, self.prompts = self.network.reference(), as_prompts(self.network, prompts)

    def quality(self):
        self.samples = sample(self.network, self.prompts, generator("referee"))
        openings = [prompt.content.rpartition("Review: ")[2] for prompt in self.prompts]
        return torch.tensor(self.judge(Completions(openings, self.samples.texts)).values).sigmoid().mean().item()

    def kl(self):
        return (self.samples.logp - self.reference.read(self.samples).logp).sum(1).mean().item()
