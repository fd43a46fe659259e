"""A saved policy's heads lie where engines that load every *.safetensors do not look."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.training.test_training import SETTINGS, build, logged
from trimtab.errors import InputError
from trimtab.models.policy_files import EARLIER_HEADS, HEADS, load_policy, save_policy
from trimtab.models.policy_files import SETTINGS as SETTINGS_FILE


def saved(base, method, folder):
    logged(learner := build(base, replace(SETTINGS[method], steps=1)))
    save_policy(learner.policy, folder)
    return learner.policy


@pytest.mark.parametrize(("method", "has_heads"), [("rloo", False), ("ppo", True), ("ilql", True)])
def test_every_safetensors_file_holds_only_the_models_weights(models, tmp_path, method, has_heads):
    policy = saved(models(), method, tmp_path)
    assert {name for file in tmp_path.rglob("*.safetensors") for name in load_file(file)} <= set(policy.lm.state_dict())
    assert (tmp_path / HEADS).exists() == has_heads
    torch.testing.assert_close(load_policy(tmp_path).state_dict(), policy.state_dict())
    pytest.importorskip("pydantic", reason="it finds an adapter's base, and this is a bare GPU image")
    from trimtab.data.sources import temporary_sources

    with temporary_sources("") as sources:
        assert (str(tmp_path / HEADS) in sources.pin("model", str(tmp_path)).files) == has_heads


def test_heads_load_from_their_earlier_file_and_are_missed_when_absent(models, tmp_path):
    policy = saved(models(), "ppo", tmp_path)
    (tmp_path / HEADS).rename(tmp_path / EARLIER_HEADS)
    with pytest.raises(InputError, match="Copy the whole folder"):
        load_policy(tmp_path)
    settings = json.loads((tmp_path / SETTINGS_FILE).read_text())
    del settings["has_heads"]
    (tmp_path / SETTINGS_FILE).write_text(json.dumps(settings))
    torch.testing.assert_close(load_policy(tmp_path).state_dict(), policy.state_dict())


def test_a_large_model_is_saved_in_several_files(models, tmp_path, monkeypatch):
    monkeypatch.setattr("trimtab.models.pretrained.LARGEST_FILE", "50KB")
    save_policy(policy := load_policy(models()), tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    torch.testing.assert_close(load_policy(tmp_path).state_dict(), policy.state_dict(), atol=0, rtol=0)
