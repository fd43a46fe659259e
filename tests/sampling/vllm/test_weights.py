"""What vLLM is given equals what a saved checkpoint holds. These tests do not need vLLM."""

import pytest
import torch
from safetensors.torch import load_file

from tests.models.test_token_rows import base_model
from trimtab.config.core import Generation, MemorySettings
from trimtab.models.policy_files import base_policy
from trimtab.sampling.vllm.weights import checkpoint_weights


def perturbed(folder, generation=Generation(max_new_tokens=24), lora_rank=None, precision="fp32", spread=0.02):  # noqa: B008
    """Return a policy that has moved from its base model, and its reference."""
    policy = base_policy(folder, "{prompt}", generation, precision, MemorySettings(lora_rank=lora_rank))
    reference, rng = policy.reference(), torch.Generator().manual_seed(0)
    for parameter in (each for each in policy.parameters() if each.requires_grad):
        parameter.data += spread * torch.randn(parameter.shape, generator=rng).to(parameter)
    return policy, reference


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mixtral"])
def test_the_weights_are_those_of_the_saved_model(models, tmp_path, architecture, lora_rank):
    def on_cpu(policy):
        return {name: tensor.detach().cpu().clone() for name, tensor in checkpoint_weights(policy.lm)}

    policy, reference = perturbed(models(architecture), lora_rank=lora_rank)
    torch.testing.assert_close(on_cpu(reference), load_file(models(architecture) / "model.safetensors"))
    given = on_cpu(policy)
    policy.make_plain()
    policy.lm.save_pretrained(tmp_path)
    torch.testing.assert_close(given, load_file(tmp_path / "model.safetensors"))


def test_the_rows_of_untrained_tokens_are_given_too(tmp_path):
    policy, _ = perturbed(base_model(tmp_path), lora_rank=2)
    given = {name: tensor.detach().clone() for name, tensor in checkpoint_weights(policy.lm)}
    policy.make_plain()
    torch.testing.assert_close(given, policy.lm.state_dict())
