"""A checkpoint in half precision stays in it, computes what its fp32 copy would, and is published in it."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GenerationConfig

from tests.learners import rolled_out
from tests.models.test_memory_settings import PROMPTS
from tests.training.test_training import SETTINGS, build, logged
from trimtab.config.core import Generation
from trimtab.errors import InputError
from trimtab.models import half_precision
from trimtab.models.half_precision import expert_weights, round_into
from trimtab.models.loading import load_frozen
from trimtab.models.policy_files import base_policy, frozen_policy, load_policy, save_policy
from trimtab.models.reward import RewardModel
from trimtab.sampling.sampler import sample
from trimtab.training.randomness import generator

GENERATION = Generation(max_new_tokens=4)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = [("gpt2", {}), ("llama", {}), ("qwen3_moe", EXPERTS), ("mamba", {})]


def converted(source, folder, dtype=torch.bfloat16):
    shutil.copytree(source, folder)
    AutoModelForCausalLM.from_pretrained(source, dtype=dtype).save_pretrained(folder)
    return folder


def dtypes(file):
    return {weight.dtype for weight in load_file(file).values()}


def share_in_half(model):
    return sum(each.numel() for each in model.parameters() if each.itemsize == 2) / model.num_parameters()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(half_precision, "CPU_CHUNK", 1000)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("family", "config"), FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_frozen_model_stays_in_half_and_samples_as_in_fp32(models, tmp_path, caplog, family, config, dtype):
    folder = converted(models(family, **config), tmp_path / "half", dtype)
    half, full = (load(folder, "{prompt}", GENERATION, "fp32") for load in (frozen_policy, base_policy))
    assert share_in_half(half.lm) > 0.85 and share_in_half(full.lm) == 0
    ours, theirs = (sample(policy, PROMPTS, generator(0)) for policy in (half, full))
    assert ours.texts == theirs.texts
    torch.testing.assert_close(half.read(ours).logp, theirs.logp, atol=1e-4, rtol=0)
    assert "Falling back" not in caplog.text


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("name", ["rloo", "reward"])
def test_lora_on_a_bf16_base_learns_what_it_does_on_its_fp32_copy(models, tmp_path, family, name):
    half = converted(models(family), tmp_path / "half")
    full = converted(half, tmp_path / "full", torch.float32)
    settings = replace(SETTINGS[name], lora_rank=2, optimizer="sgd", learning_rate=0.1)
    learners = [build(folder, settings) for folder in (half, full)]
    assert share_in_half(learners[0].networks()[0].transformer) > 0.8
    for learner in learners:
        logged(learner)
    ours, theirs = ({k: v for k, v in each.named_parameters() if v.requires_grad} for each in learners)
    assert all(weight.any() for key, weight in ours.items() if "lora_B" in key)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_policy_is_published_as_its_checkpoint_came(models, tmp_path, lora_rank, dtype):
    source, saved = converted(models(), tmp_path / "source", dtype), tmp_path / "saved"
    (source / "preprocessor_config.json").write_text('{"size": 896}')
    learner = build(source, replace(SETTINGS["rloo"], lora_rank=lora_rank, learning_rate=0.03), "bf16")
    logged(learner)
    samples = rolled_out(learner.policy, PROMPTS, generator(0))
    before = load_file(source / "model.safetensors").keys()
    shutil.rmtree(source)

    learner.policy.make_plain()
    umask = os.umask(0o027)
    try:
        save_policy(learner.policy, saved)
    finally:
        os.umask(umask)
    assert dtypes(saved / "model.safetensors") == {dtype} == {AutoModelForCausalLM.from_pretrained(saved).dtype}
    assert load_file(saved / "model.safetensors").keys() == before
    assert (saved / "preprocessor_config.json").read_text() == '{"size": 896}'
    assert {path.stat().st_mode & 0o777 for path in saved.iterdir()} == {0o640}
    torch.testing.assert_close(load_policy(saved, "fp32").read(samples).logp, samples.logp, atol=0.1, rtol=0)


def test_a_reward_model_is_saved_and_loaded_in_bf16(models, tmp_path):
    RewardModel.new(converted(models("llama"), tmp_path / "half"), "{prompt}", "fp32", 0).save(tmp_path / "saved")
    assert dtypes(tmp_path / "saved/model.safetensors") == {torch.bfloat16}
    assert len({path.stat().st_mode for path in (tmp_path / "saved").iterdir()}) == 1, "the weights follow the umask"
    assert share_in_half(RewardModel.load(tmp_path / "saved", "fp32").transformer) > 0.9


def test_a_config_that_is_wrong_about_the_precision_rounds_nothing(models, tmp_path):
    folder = shutil.copytree(models(), tmp_path / "model")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("float32", "bfloat16"))
    assert share_in_half(load_frozen(AutoModelForCausalLM, folder)) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_the_mean_and_what_is_exact(dtype):
    step, rng = torch.finfo(dtype).eps, torch.Generator().manual_seed(0)
    values = torch.tensor([1 + step / 10, -1 - step / 4, 1 + step, 0]).repeat(20_000, 1)
    errors = (round_into(torch.empty_like(values, dtype=dtype), values, rng).double() - values) / step
    assert errors.mean(0).abs().max() < 0.01 and errors.abs().max() < 1
    assert not errors[:, 2:].any()


def test_frozen_experts_are_in_bf16_and_read_exactly_as_trained_ones(models):
    policy = base_policy(models("qwen3_moe", **EXPERTS), "{prompt}", GENERATION, "bf16")
    reference, samples = policy.reference(), rolled_out(policy, PROMPTS, generator(0))
    assert {weight.dtype for weight in expert_weights(reference).values()} == {torch.bfloat16}
    assert torch.equal(reference.read(samples).logp, samples.logp)


@pytest.mark.parametrize(("tokenizer", "limits"), [("plain", (4, None)), ("chat", (None, 96))])
def test_only_a_model_that_does_not_end_its_answers_keeps_the_runs_limit(models, tmp_path, tokenizer, limits):
    save_policy(base_policy(models("llama", tokenizer), "{prompt}", GENERATION, "fp32"), tmp_path)
    saved = GenerationConfig.from_pretrained(tmp_path)
    assert (saved.max_new_tokens, saved.max_length) == limits
    assert load_policy(tmp_path).generation == GENERATION


def quantized(source, folder, settings):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


@pytest.mark.parametrize("method", ["awq", "bitsandbytes", "gptq"])
def test_a_quantized_checkpoint_is_refused(project, models, method):
    folder = quantized(models(), project.folder / "quantized", {"quant_method": method, "bits": 4})
    project.set(model="quantized")("validate").refused(f"quantized with {method}", "lora_rank")
    with pytest.raises(InputError, match=method):
        load_frozen(AutoModelForCausalLM, folder)


def test_an_fp8_checkpoint_is_dequantized(models, tmp_path):
    source = converted(models("llama"), tmp_path / "half")
    folder = quantized(source, tmp_path / "fp8", {"quant_method": "fp8", "weight_block_size": [16, 16]})
    weights = load_file(source / "model.safetensors")
    for name, weight in [each for each in weights.items() if "_proj" in each[0]]:
        weights[name] = (weight * 64).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weight.shape], 1 / 64)
    save_file(weights, folder / "model.safetensors")

    save_policy(frozen_policy(folder, "{prompt}", GENERATION, "fp32"), tmp_path / "saved")
    assert "quantization_config" not in (tmp_path / "saved/config.json").read_text()
    saved, original = (load_file(each / "model.safetensors") for each in (tmp_path / "saved", source))
    torch.testing.assert_close(saved, original, atol=1e-3, rtol=0.07)
