"""LoRA, gradient checkpointing, frozen weights in bf16 and static decoding change no result."""

import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.learners import rolled_out
from tests.models.test_models import ARCHITECTURES, policy_of, random_ids
from tests.training.test_training import SETTINGS, Folders, build, every_method, logged
from trimtab.data.content import Prompt
from trimtab.models.hardware import linear_layers
from trimtab.models.packing import Branch
from trimtab.models.policy_files import load_policy, save_policy
from trimtab.models.reward import RewardModel
from trimtab.sampling.sampler import sample
from trimtab.training.loop import Step, accumulate, train
from trimtab.training.randomness import generator

PROMPTS = [Prompt("", random_ids(random.Random(size), size, size)) for size in (3, 30, 1, 7) for _ in range(3)]
TOLERANCE = 1e-3 if torch.cuda.is_available() else 0


@every_method
def test_lora_moves_only_adapters_and_heads_and_resumes_from_them(models, name, tmp_path):
    settings = replace(SETTINGS[name], lora_rank=2)
    fresh, whole, resumed = (build(models(), settings) for _ in range(3))
    train(whole, 0, lambda event: None, Folders(tmp_path))
    before, after = (dict(method.named_parameters()) for method in (fresh, whole))
    moved = [key for key in before if not torch.equal(before[key], after[key])]
    assert any("lora_" in key for key in moved)
    saved = [key for file in (tmp_path / "4").rglob("*.safetensors") for key in load_file(file)]
    assert saved and not [key for key in (*moved, *saved) if "base_layer" in key or "wte" in key]
    assert train(resumed, 0, lambda event: None, Folders(tmp_path)) == 4
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_with_lora_the_reference_is_the_same_weights_and_the_policy_is_published_merged(models, architecture, tmp_path):
    method = build(models(architecture), replace(SETTINGS["rloo"], lora_rank=2, learning_rate=0.03))
    policy, first = method.policy, logged(method)[0]
    assert first["kl"] == pytest.approx(0, abs=1e-5)
    assert all(method.reference.get_parameter(key) is policy.get_parameter(key) for key in policy.fixed)
    samples, base = sample(policy, PROMPTS, generator(0)), policy_of(models(architecture))
    torch.testing.assert_close(method.reference.read(samples).logp, base.read(samples).logp)
    assert (samples.logp - base.read(samples).logp).abs().max() > 0.05

    policy.make_plain()
    save_policy(policy, tmp_path)
    assert not any(AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)[1].values())
    torch.testing.assert_close(load_policy(tmp_path, "fp32").read(samples).logp, samples.logp, atol=1e-4, rtol=0)


def test_an_update_finer_than_bf16_survives_merging(models):
    policy = build(models("llama"), replace(SETTINGS["rloo"], lora_rank=2, lora_alpha=4), "bf16").policy
    layer = policy.backbone.layers[0].mlp.up_proj
    layer.lora_B.default.weight.data.fill_(3e-4)
    base, update = layer.weight.float(), layer.get_delta_weight("default").detach()

    def share_kept(merged):
        return float(((merged.detach().bfloat16().float() - base) * update).sum() / update.square().sum())

    policy.make_plain()
    assert share_kept(base + update) < 0.8
    assert share_kept(policy.backbone.layers[0].mlp.up_proj.weight) == pytest.approx(1, abs=0.1)


def test_a_reward_model_trained_with_lora_keeps_its_scores_when_saved(models, tmp_path):
    method = build(models("llama"), replace(SETTINGS["reward"], lora_rank=2, learning_rate=0.03))
    logged(method)
    scores = method.model.read(branches := [Branch(prompt.ids, 1) for prompt in PROMPTS]).cpu()
    method.model.make_plain()
    method.model.save(tmp_path)
    torch.testing.assert_close(RewardModel.load(tmp_path, "fp32").read(branches), scores, atol=1e-4, rtol=1e-4)
    assert not any(AutoModelForSequenceClassification.from_pretrained(tmp_path, output_loading_info=True)[1].values())


@every_method
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_gradient_checkpointing_keeps_less_for_the_same_gradient(models, name, lora_rank):
    def outcome(on):
        method, kept = build(models(), replace(SETTINGS[name], gradient_checkpointing=on, lora_rank=lora_rank)), []
        batch = next(method.batches(Step(1, 0, lambda event: None)))
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(1) or tensor, lambda tensor: tensor):
            accumulate(method, batch)
        return len(kept), [each.grad for each in method.parameters() if each.grad is not None]

    (few, recomputed), (many, plain) = outcome(True), outcome(False)
    assert few < many - 20
    torch.testing.assert_close(recomputed, plain)


def test_with_gradient_checkpointing_the_reference_stays_behind(models):
    on, off = (logged(build(models(), replace(SETTINGS["rloo"], gradient_checkpointing=on))) for on in (True, False))
    assert on[-1]["kl"] == pytest.approx(off[-1]["kl"], abs=1e-3)


@pytest.mark.parametrize(("architecture", "config"), ARCHITECTURES)
def test_a_reference_in_bf16_reads_exactly_as_its_policy_does(models, architecture, config):
    policy = policy_of(models(architecture, **config), "bf16")
    reference, samples = policy.reference(), rolled_out(policy, PROMPTS, generator(0))
    for network, dtype in ((policy, torch.float32), (reference, torch.bfloat16)):
        assert {layer.weight.dtype for layer in linear_layers(network.backbone).values()} == {dtype}
    assert torch.equal(reference.read(samples).logp, samples.logp)
