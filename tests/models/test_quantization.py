"""QLoRA computes what LoRA does on the dequantised model, and publishes into the original one."""

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from tests.learners import LORA, adapted, rolled_out
from trimtab.config.core import MemorySettings
from trimtab.models.memory import Hardware, Memory, Size
from trimtab.models.policy_files import load_policy, save_policy
from trimtab.training.randomness import generator

quantization = pytest.importorskip("trimtab.models.quantization", reason="it needs bitsandbytes", exc_type=ImportError)
QLORA = MemorySettings(lora_rank=4, quantize="4bit")


def packed_layers(policy):
    return {name: each for name, each in policy.named_modules() if isinstance(each, quantization.Quantized)}


def gradients(policy, batch):
    weights = [weight for name, weight in policy.named_parameters() if "lora_" in name]
    return torch.cat([each.flatten() for each in torch.autograd.grad(policy(batch).logp.sum(), weights)])


@pytest.mark.parametrize(("family", "precision", "tolerance"), [("gpt2", "fp32", 1e-4), ("llama", "bf16", 0.05)])
def test_gradients_are_those_of_the_dequantised_model_also_after_sampling(models, family, precision, tolerance):
    ours, plain = (adapted(models(family), settings, precision) for settings in (QLORA, LORA))
    batch = rolled_out(ours, [ours.codec.prompt("the food was")] * 4, generator(0))  # in eval mode, with no gradients
    ours.reference().read(batch)
    unrounded = gradients(plain, batch)
    for name, layer in packed_layers(ours).items():
        own = plain.get_submodule(name)
        own.weight.data.copy_(layer.matrix().T if isinstance(own, Conv1D) else layer.matrix())
    got, wanted = gradients(ours, batch), gradients(plain, batch)
    assert (got - wanted).norm() < tolerance * wanted.norm() < (unrounded - wanted).norm()


def test_the_matrices_take_under_three_tenths_of_bf16_as_the_estimate_says(models):
    folder = models("llama", hidden_size=256, intermediate_size=512)
    layers = packed_layers(policy := adapted(folder, QLORA)).values()
    held = sum(t.nbytes for each in layers for t in (each.packed, each.state.absmax, each.state.state2.absmax))
    size = Size.of(folder)
    assert held < 0.3 * 2 * size.linear == 0.6 * sum(each.original.weight.numel() for each in layers)
    estimates = [Memory(size, Hardware(bf16=False), settings).frozen() for settings in (LORA, QLORA)]
    assert estimates[0] - estimates[1] == pytest.approx(4 * size.linear - held, rel=0.01)
    assert list(packed_layers(policy.reference()).values()) == list(layers), "the reference shares them"
    assert not [name for name in policy.state_dict() if "base_layer" in name]


def test_the_published_model_is_the_original_with_the_adapter(models, tmp_path):
    for name, settings in {"quantized": QLORA, "plain": LORA}.items():
        (policy := adapted(models("llama"), settings)).make_plain()
        save_policy(policy, tmp_path / name)
    torch.testing.assert_close(*(load_policy(tmp_path / name).state_dict() for name in ("quantized", "plain")))
