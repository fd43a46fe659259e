"""The `normalize` stage: whose samples it fits on, and what it warns of."""

import string

import pytest
import torch

from tests.project import pairs
from trimtab.runtime.mirror import history_of


def samples_of(project):
    return history_of(project.stages("--until", "normalize")["normalize"]["uri"]).tables["samples"]


def test_the_samples_are_the_base_models_whatever_the_rewards_backbone(project, models):
    own, other = samples_of(project), samples_of(project.set(reward__model=str(models("llama", "other"))))
    assert [row["response"] for row in own] == [row["response"] for row in other]
    assert [row["raw"] for row in own] != [row["raw"] for row in other]
    rewards = torch.tensor([row["reward"] for row in other])
    assert (rewards.mean().item(), rewards.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize(
    ("is_chat", "stop", "warns"), [(True, [], True), (False, [], False), (True, list(string.printable), False)]
)
def test_answers_that_are_mostly_cut_off_draw_a_warning(project, models, is_chat, stop, warns):
    project.scored_by(model=str(models("llama", "chat")), generation__stop=stop, data__as_chat=False)
    if is_chat:
        project.write("prompts.jsonl", [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in pairs(50)])
    warnings = project.stages("--until", "normalize")["normalize"]["warnings"]
    assert any("were cut off at generation.max_new_tokens (6)" in warning for warning in warnings) == warns
