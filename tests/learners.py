"""Shortcuts into the training core."""

from trimtab.methods.base import Task
from trimtab.scorers.base import Completions, from_function


def learner_of(policy, prompts, reward, settings, constraints=(), features=()):
    """`reward` is a plain function of prompts and responses, or None."""
    return settings.build(Task(policy, prompts, reward and from_function(reward), 0, constraints, features))


def ilql_on(policy, episodes, settings):
    """ILQL on episodes as they are, with no end token added."""
    return settings.build(Task(policy, [], None, 0, rows=Rows(episodes)))


def scores_of(scorer, prompts, responses):
    return scorer(Completions(prompts, responses)).values


class Rows(list):
    """Records that are ready as they are, in place of a table."""

    def map(self, _):
        return self
