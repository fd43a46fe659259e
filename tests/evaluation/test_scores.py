import pytest
import torch

from trimtab.data.content import Prompt
from trimtab.evaluation.scores import paired_difference, worst_drops


def rows(prompts, rewards):
    return [{"prompt_id": prompt, "reward": reward} for prompt, reward in zip(prompts, rewards, strict=True)]


def test_a_paired_difference_is_that_of_the_means_on_the_shared_prompts():
    prompts = [0, 0, 0, 1, 2, 3, 4]
    ours, theirs = rows([*prompts, 9], [1, 2, 3, 0, 0, 0, 1, 50]), rows(prompts, [0, 0, 0, 1, 1, 1, 1])
    assert paired_difference(ours, theirs, "reward").value == pytest.approx(3 / 7)
    assert paired_difference(ours, [], "reward") is paired_difference(ours, theirs, "judge") is None


def test_pairing_shows_a_small_difference_beside_a_wide_spread():
    ours, theirs = (rows(range(8), [100 * n + lead for n in range(8)]) for lead in (1, 0))
    assert paired_difference(ours, theirs[::-1], "reward") == (1, 1, 1)


def test_the_worst_drops_come_first_and_a_prompt_comes_once():
    prompts, texts = [Prompt(text, []) for text in "aabc"], ["w", "x", "y", "z"]
    worst = worst_drops("judge", "base", prompts, (texts, torch.tensor([-2, -3, 1, -1])), (texts, torch.zeros(4)))
    assert [(row["prompt"], row["response"], row["score"]) for row in worst] == [("a", "x", -3), ("c", "z", -1)]
