import random
from collections import deque
from dataclasses import replace
from itertools import pairwise

import pytest

from tests.learners import ilql_on
from tests.tabular import Digits, Table
from trimtab.config.core import Generation
from trimtab.data.content import Prompt
from trimtab.methods.ilql import ILQLSettings
from trimtab.methods.ilql.learner import Episode, best_beta
from trimtab.methods.ilql.steering import SteeredPolicy
from trimtab.sampling.sampler import sample
from trimtab.scorers.scoring import repetition
from trimtab.training.loop import train
from trimtab.training.randomness import generator


class NodeTable(Table):
    """Its state is the node that the walk is at."""

    def rows(self, ids):
        return ids


def distances_to_zero(links):
    distance, waiting = {0: 0}, deque([0])
    while waiting:
        node = waiting.popleft()
        for other in (other for other in links if node in links[other] and other not in distance):
            distance[other] = distance[node] + 1
            waiting.append(other)
    return distance


def trained_on_walks(links, walks, **settings):
    rng, episodes = random.Random(0), []
    for _ in range(walks):
        path = [rng.randrange(1, len(links))]
        while path[-1]:
            path.append(rng.choice(links[path[-1]]))
        episodes.append(Episode(path[:1], path[1:], [-1.0] * (len(path) - 1)))
    generation = Generation(max_new_tokens=30, batch_size=4000)
    policy = SteeredPolicy(NodeTable(len(links), len(links)), Digits(end=0), generation, "fp32")
    settings = ILQLSettings(learning_rate=0.05, head_learning_rate=0.01, head_width=64, alpha=0.5, **settings)
    settings = replace(settings, sweep_every=settings.steps)  # a walk has no text for a sweep to score
    train(ilql_on(policy, episodes, settings), 0, lambda event: None)
    return policy


def share_of_shortest_paths(policy, links, beta):
    policy.steering.beta, distance = beta, distances_to_zero(links)
    starts = [node for node in links if node] * 100
    walks = sample(policy, [Prompt("", [node]) for node in starts], generator(0)).ids()
    paths = [[start, *walk] for start, walk in zip(starts, walks, strict=True)]
    legal = [all(b in links[a] for a, b in pairwise(path)) for path in paths]
    shortest = [path[-1] == 0 and len(path) - 1 == distance[path[0]] for path in paths]
    return sum(a and b for a, b in zip(legal, shortest, strict=True)) / len(paths)


@pytest.mark.slow
def test_eight_nodes():
    links = {node: [(node + step) % 8 for step in (1, 3, 6)] for node in range(8)}
    policy = trained_on_walks(links, 500, steps=600, batch_size=32)
    assert share_of_shortest_paths(policy, links, 0) == pytest.approx(0.28, abs=0.07)
    assert share_of_shortest_paths(policy, links, 8) >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_twenty_nodes_with_random_links(seed):
    rng = random.Random(seed)
    links = {node: list({(node + 1) % 20, *rng.sample(range(20), 2)} - {node}) for node in range(20)}
    policy = trained_on_walks(links, 1000, steps=800, batch_size=32, tau=0.9)
    shares = [share_of_shortest_paths(policy, links, beta) for beta in (0, 8)]
    print(f"shortest paths at beta 0 and 8: {shares}")
    assert shares[1] >= max(0.9, shares[0] + 0.5)


def test_repetition():
    assert [repetition(text) for text in ("", "a b c", "a a a a a")] == [0, 0, 0.75]


def test_the_best_beta_is_the_best_that_does_not_repeat_itself():
    rewards = {0: (0.1, 0.0), 2: (0.9, 0.02), 4: (0.8, 0.05), 16: (2.0, 0.7)}
    assert best_beta({beta: {"reward": r, "repetition": p} for beta, (r, p) in rewards.items()}, 0.1) == 2
