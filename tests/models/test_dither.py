"""Training in bf16 must see small updates to a bf16 checkpoint, and publish the weights that it saw."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.tiny import make_tokenizer
from trimtab.config.core import Generation
from trimtab.models.half_precision import dither
from trimtab.models.policy_files import base_policy, save_policy
from trimtab.sampling.sampler import sample
from trimtab.training.randomness import generator


@pytest.mark.parametrize("share", [0.01, 0.1, 0.4])
def test_an_update_far_below_the_spacing_survives_rounding_on_average(share):
    stored = (1 + torch.rand(300, 300, generator=generator(0))).bfloat16().float()
    update, weights = share * 2**-7, stored.clone()  # bf16's values are 2**-7 apart between 1 and 2
    assert torch.equal((stored + update).bfloat16().float()[stored < 2], stored[stored < 2])
    dither(weights)
    assert ((weights + update).bfloat16().float() - stored).mean() == pytest.approx(update, rel=0.05)


def test_dither_changes_no_rounded_value_and_a_shard_gets_its_own_rows_offsets():
    scales = torch.logspace(-30, 30, 2100)[:, None] * (torch.arange(600) % 7 > 0)
    stored = (torch.randn(2100, 600, generator=generator(0)) * scales).bfloat16()
    whole, shard = stored.float(), stored[1900:].float()
    dither(whole)
    dither(shard, first_row=1900)
    assert torch.equal(whole.bfloat16(), stored) and torch.equal(shard, whole[1900:])


def test_the_saved_matrices_are_those_that_training_computed_with(models, tmp_path):
    AutoModelForCausalLM.from_pretrained(models("llama"), dtype=torch.bfloat16).save_pretrained(tmp_path / "half")
    make_tokenizer().save_pretrained(tmp_path / "half")
    policy = base_policy(tmp_path / "half", "{prompt}", Generation(max_new_tokens=8), "bf16")
    samples = sample(policy, [policy.codec.prompt("the food")] * 4, generator(0))
    before = policy.read(samples).logp
    policy.dither()
    assert torch.equal(policy.read(samples).logp, before)

    for name, weight in policy.lm.named_parameters():
        if name.endswith("proj.weight"):
            weight.data *= 1.001  # bf16 would round every one of these back
    assert not torch.equal(policy.read(samples).logp, before)
    computed_with = {name: each.bfloat16() for name, each in policy.lm.named_parameters() if each.dim() == 2}
    policy.make_plain()
    save_policy(policy, tmp_path / "tuned")
    saved = dict(AutoModelForCausalLM.from_pretrained(tmp_path / "tuned", dtype="auto").named_parameters())
    assert all(torch.equal(saved[name], each) for name, each in computed_with.items())
