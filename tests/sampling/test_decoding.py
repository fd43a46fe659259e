"""Static and lean decoding give the samples of transformers' own, and fall back where they would not."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.decoding import operations_a_token
from tests.devices import ROUNDING
from tests.learners import LORA, adapted
from tests.models.test_memory_settings import PROMPTS
from tests.models.test_models import policy_of
from trimtab.config.core import MemorySettings
from trimtab.models import reordering
from trimtab.models.llama_blocks import LLAMA_LIKE
from trimtab.models.packing import PACKABLE
from trimtab.sampling import graphs
from trimtab.sampling.sampler import sample
from trimtab.training.randomness import generator


def assert_same(ours, plain):
    for column in ("tokens", "mask", "finished", "logp"):
        torch.testing.assert_close(getattr(ours, column), getattr(plain, column), atol=ROUNDING, rtol=0)


def replayed_trace(step, device):
    """As a CUDA graph does, it records the kernels of one step and never runs its Python again."""
    return make_fx(lambda: step())()


@pytest.mark.parametrize("architecture", PACKABLE)
def test_static_decoding_gives_the_same_samples(models, architecture, monkeypatch):
    monkeypatch.setattr(graphs, "COLUMNS_AT_ONCE", 8)
    if not torch.cuda.is_available():
        monkeypatch.setattr(graphs, "capture", replayed_trace)
    policy = policy_of(models(architecture), static=True, batch_size=3, stop=("e", "a"))
    plain = sample(policy_of(models(architecture), refill=False, stop=("e", "a")), PROMPTS, generator(0))
    assert_same(sample(policy, PROMPTS, generator(0)), plain)
    assert policy.fast_paths.graph and 0 < plain.finished.sum() < len(PROMPTS)


@pytest.mark.parametrize("broken", [lambda step, _: lambda: -step(), lambda step, _: 1 / 0])
def test_a_graph_that_is_wrong_or_cannot_be_captured_is_dropped(models, broken, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "capture", broken)
    static, plain = (sample(policy_of(models(), static=static), PROMPTS, generator(0)) for static in (True, False))
    assert_same(static, plain)
    assert caplog.text.count("The CUDA graph") == 1


@pytest.mark.parametrize("settings", [MemorySettings(), LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("least_values", [1, reordering.LEAST_VALUES], ids=["joined", "apart"])
@pytest.mark.parametrize("family", LLAMA_LIKE)
def test_lean_decoding_gives_the_same_samples_and_alters_no_weight(models, family, settings, least_values, monkeypatch):
    monkeypatch.setattr(reordering, "LEAST_VALUES", least_values)
    policy = adapted(models(family), settings)
    for name, weight in policy.backbone.named_parameters():
        if weight.ndim == 1:  # gains and biases start at values that would hide a mistake
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator(name)).to(weight)
    before = {name: weight.clone() for name, weight in policy.state_dict().items()}
    for each in (policy, policy.reference()):
        each.fast_paths.lean = None
        ours = sample(each, PROMPTS, generator(0))
        assert each.fast_paths.lean
        each.fast_paths.lean = False
        assert_same(ours, sample(each, PROMPTS, generator(0)))
    torch.testing.assert_close(policy.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("settings", [MemorySettings(), LORA], ids=["whole", "lora"])
def test_lean_decoding_halves_the_operations_of_a_block_in_bf16(models, settings):
    def operations(layers, is_lean):
        policy = adapted(models("llama", num_hidden_layers=layers), settings, "bf16")
        policy.fast_paths.lean, policy.fast_paths.graph = is_lean, False
        return operations_a_token(policy, PROMPTS[:1])

    assert 2 * (operations(2, True) - operations(1, True)) <= operations(2, False) - operations(1, False)


def test_a_model_that_lean_decoding_gets_wrong_keeps_its_own(models, caplog):
    policy = policy_of(models("llama"))
    policy.backbone.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 3 * output)
    samples = sample(policy, PROMPTS, generator(0))
    assert "Lean decoding for LlamaForCausalLM differs" in caplog.text
    torch.testing.assert_close(samples.logp, policy.read(samples).logp, atol=ROUNDING, rtol=0)
