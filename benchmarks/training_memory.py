"""Measured peaks of training on random models: beside the estimate, and beside a plain policy update."""

import multiprocessing
import os
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.timing import peak_bytes
from tests.learners import learner_of, planned
from tests.tiny import make_config, make_tokenizer
from trimtab.cli import TORCH_ENVIRONMENT
from trimtab.config.core import Generation, RewardSettings
from trimtab.data.content import Prompt
from trimtab.methods.online.learner import Experience
from trimtab.methods.reward_modelling import Comparison, RewardModelling
from trimtab.methods.rloo import RLOOSettings
from trimtab.models.hardware import best_device, uses_bf16
from trimtab.models.memory import Hardware, Size
from trimtab.models.policy_files import base_policy
from trimtab.models.reward import RewardModel
from trimtab.preflight.memory_peaks import policy_peak, reward_peak
from trimtab.rollouts.source import Rollouts
from trimtab.sampling.sampler import Samples
from trimtab.training.loop import accumulate, train

ROWS, PROMPT_TOKENS, GENERATION = 8, 120, Generation(max_new_tokens=8)
LEAN = {"lora_rank": 16, "gradient_checkpointing": True}
# Width and layers, and the settings to train each with.
CASES = {
    (512, 8): [RewardSettings(epochs=1, batch_size=ROWS), RLOOSettings(steps=2, batch_size=ROWS, samples_per_prompt=2)],
    (1024, 16): [
        RewardSettings(epochs=1, batch_size=ROWS),
        RLOOSettings(steps=2, batch_size=ROWS, samples_per_prompt=2),
        RLOOSettings(steps=2, batch_size=ROWS, samples_per_prompt=2, **LEAN),
    ],
}


def save_llama(folder, vocabulary, width, layers):
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    shape |= {"num_attention_heads": width // 64, "num_key_value_heads": width // 128, "max_position_embeddings": 1024}
    config = make_config("llama", vocabulary, initializer_range=0.02, tie_word_embeddings=True, **shape)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def noise(prompts, responses):
    return [random.random() for _ in responses]


def training(folder, settings):
    rows = torch.randint(2, 300, (2 * ROWS, PROMPT_TOKENS)).tolist()
    if isinstance(settings, RewardSettings):
        data = [Comparison(ids, [ids[:4], ids[4:8]], [0]) for ids in rows]
        method = RewardModelling(RewardModel.new(folder, "{prompt}", "auto", 0, settings), data, planned(settings))
    else:
        policy = base_policy(folder, "{prompt}", GENERATION, "auto", settings)
        method = learner_of(policy, [Prompt("", ids) for ids in rows], noise, settings)
    train(method, 0, lambda event: None)
    return peak_bytes()


def long_update(folder, plain):
    """Eight responses of 512 tokens, in one pass on both sides."""
    ids = torch.randint(150_000, (8, 16 + 512), device=best_device())
    if plain:
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(ids.device)(ids[:, :-1]).logits
        logits[:, 15:].log_softmax(-1).gather(2, ids[:, 16:, None]).mean().backward()
        return peak_bytes()
    policy, tokens = base_policy(folder, "{prompt}", GENERATION, "fp32"), ids[:, 16:]
    zeros, ones = torch.zeros_like(tokens).float(), tokens.new_ones(8).float()
    prompts = [Prompt("", row) for row in ids[:, :16].tolist()]
    rollouts = Rollouts.unscored(Samples(prompts, tokens, tokens >= 0, [""] * 8, ["finished"] * 8, zeros, zeros))
    batch = Experience(**vars(rollouts), advantages=ones)
    accumulate(learner_of(policy, prompts, noise, RLOOSettings(micro_batch_tokens=ids.numel())), batch)
    return peak_bytes()


def alone(work, *arguments):
    """In a new process, which has a peak of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def compare_estimate(folder, shape, cases):
    hardware = Hardware(uses_bf16("auto", best_device()), gpu=torch.cuda.is_available())
    save_llama(folder, 50_000, *shape)
    size, tokens = Size.of(folder), PROMPT_TOKENS + GENERATION.max_new_tokens
    for settings in cases:
        if isinstance(settings, RewardSettings):
            estimate = reward_peak(size, settings, tokens, hardware)
        else:
            estimate = policy_peak(size, settings, GENERATION, tokens, hardware)
        peak, kind = alone(training, folder, settings), type(settings).__name__
        what = f"{size.parameters / 1e6:.0f} M, {kind}, lora_rank {settings.lora_rank}"
        print(f"{what}: estimated {estimate / 1e9:.1f} GB, measured {peak / 1e9:.1f} GB", flush=True)


def main():
    os.environ.update(TORCH_ENVIRONMENT)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "--quick" in sys.argv:
            shape = (max if torch.cuda.is_available() else min)(CASES)
            compare_estimate(folder, shape, CASES[shape][1:])
            return
        save_llama(folder, 150_000, 256, 4)
        ours, plain = (alone(long_update, folder, plain) / 1e9 for plain in (False, True))
        print(f"150,000 words, 8 responses of 512 tokens: {ours:.2f} GB beside {plain:.2f} GB ({ours / plain:.2f})")
        for shape, cases in CASES.items():
            compare_estimate(folder, shape, cases)


if __name__ == "__main__":
    main()
