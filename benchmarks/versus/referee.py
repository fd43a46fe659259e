"""Measures both sides' weights by the same code, on held-out rows."""

import torch
import torch.nn.functional as F

from benchmarks.models import SENTIMENT, download
from benchmarks.versus.ours import checker, comparisons, environment_of, new_policy, prompts_of
from trimtab.methods.distill.learner import whole_vocabulary_loss
from trimtab.methods.preference.learner import read_logprobs
from trimtab.methods.reward_modelling import Comparisons
from trimtab.methods.sft import row_losses
from trimtab.models.policy_files import frozen_policy
from trimtab.models.reward import RewardModel
from trimtab.rollouts.source import RolloutSource, loaded
from trimtab.sampling.sampler import sample
from trimtab.scorers.base import Completions
from trimtab.scorers.neural import load_classifier
from trimtab.training.randomness import generator

POSITIVE = 1  # the judge's label
DPO_BETA = 0.1


class Referee:
    def __init__(self, workload, task):
        self.network, self.rows = new_policy(task.model, "auto", workload.new_tokens), task.held_out

    def load(self, weights):
        self.network.transformer.load_state_dict(torch.load(weights, mmap=True))

    def quality(self):
        raise NotImplementedError

    def kl(self):
        """Return the KL from the starting model, for a method that has a budget of it."""
        return 0


class RewardLoss(Referee):
    def __init__(self, workload, task):
        self.network = RewardModel.new(task.model, "{prompt}", "auto", seed=0)
        self.branches = Comparisons(comparisons(task.held_out)).branches()

    def quality(self):
        chosen, rejected = self.network.read(self.branches).view(-1, 2).T
        return -F.logsigmoid(chosen - rejected).mean().item()


class TokenLoss(Referee):
    def quality(self):
        return row_losses(self.network, self.rows).mean().item()


class DPOLoss(Referee):
    """It reads pairs that were trained on, since so few steps teach nothing of other people's preferences."""

    def __init__(self, workload, task):
        super().__init__(workload, task)
        self.rows = comparisons(task.rows[: len(task.held_out)])
        self.reference_logp = read_logprobs(self.network, self.rows, 2)

    def quality(self):
        chosen, rejected = (read_logprobs(self.network, self.rows, 2) - self.reference_logp).T
        return -F.logsigmoid(DPO_BETA * (chosen - rejected)).mean().item()


class MeanReward(Referee):
    def __init__(self, workload, task):
        super().__init__(workload, task)
        scorers, environment = loaded(reward=checker(workload.name)), task.helper and environment_of(task.helper)
        self.source = RolloutSource(self.network.generation, scorers, environment=environment)

    def quality(self):
        samples = self.source.sample(self.network, prompts_of(self.network, self.rows), generator("referee"))
        return self.source.score(samples)[0].rewards.mean().item()


class TeacherKL(Referee):
    """It reads the starting model's answers each time, so that no luck in sampling moves it."""

    def __init__(self, workload, task):
        super().__init__(workload, task)
        self.teacher = frozen_policy(task.helper, "{prompt}", self.network.generation, "auto")
        self.samples = sample(self.network, prompts_of(self.network, self.rows), generator("referee"))

    @torch.no_grad()
    def quality(self):
        return float(whole_vocabulary_loss(self.network, self.teacher, self.samples).sum() / self.samples.mask.sum())


class PositiveShare(Referee):
    """The judge had no part in the reward. It reads each new review without those before it."""

    def __init__(self, workload, task):
        super().__init__(workload, task)
        self.judge = load_classifier(download(SENTIMENT), POSITIVE, "{prompt}", "auto")
        self.reference, self.prompts = self.network.reference(), prompts_of(self.network, self.rows)

    def quality(self):
        self.samples = sample(self.network, self.prompts, generator("referee"))
        openings = [prompt.content.rpartition("Review: ")[2] for prompt in self.prompts]
        return torch.tensor(self.judge(Completions(openings, self.samples.texts)).values).sigmoid().mean().item()

    def kl(self):
        return (self.samples.logp - self.reference.read(self.samples).logp).sum(1).mean().item()
