"""Count the operations that the built-in sampler dispatches for each token, and time a token and a turn."""

from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.models import CHAT, download
from benchmarks.timing import seconds
from trimtab.config.core import Generation, MemorySettings
from trimtab.data.content import Prompt
from trimtab.models.policy_files import base_policy
from trimtab.sampling.sampler import Dialogue, sample
from trimtab.training.randomness import generator

ROWS, TOKENS, TURNS, OBSERVED = 32, 128, 8, [504, 1350, 314, 216]


class Counting(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.operations += 1
        return operation(*arguments, **keywords or {})


def sampled(policy, prompts, tokens, dialogue=None):
    policy.end_tokens, policy.generation = [], replace(policy.generation, max_new_tokens=tokens)
    return sample(policy, prompts, generator(0), dialogue)


def operations_a_token(policy, prompts):
    def count(tokens):
        with Counting() as counting:
            sampled(policy, prompts, tokens)
        return counting.operations

    sampled(policy, prompts, 2)  # the first use checks the fast paths
    return (count(4) - count(2)) // 2


def converse(policy, prompts, turns):
    """Sample `TOKENS` in all, with a short observation after each turn."""
    dialogue = Dialogue()
    for _ in range(turns):
        turn = sampled(policy, prompts, TOKENS // turns, dialogue)
        prompts = [Prompt("", each.ids + ids + OBSERVED) for each, ids in zip(prompts, turn.ids(), strict=True)]


def main():
    folder, questions = download(CHAT), [f"Write {count} lines about the sea." for count in range(2, 6)]
    for precision in ("bf16", "fp32"):
        for rank in (16, None):
            policy = base_policy(folder, "{prompt}", Generation(), precision, MemorySettings(lora_rank=rank))
            prompts = [policy.codec.prompt([{"role": "user", "content": text}]) for text in questions]
            operations, samples = operations_a_token(policy, prompts[:1]), sampled(policy, prompts[:2], 16)
            gap = (policy.read(samples).logp - samples.logp).abs().mean()
            print(f"{precision}, lora_rank {rank}: {operations} operations a token, {gap:.1e} nats from the trainer")
    prompts = [prompt for prompt in prompts for _ in range(ROWS // len(prompts))]
    one, many = (seconds(lambda turns=turns: converse(policy, prompts, turns)) for turns in (1, TURNS))
    print(f"{ROWS} rows on {torch.get_num_threads()} threads: {ROWS * TOKENS / one:.0f} tokens a second")
    print(f"{TURNS} turns take {many / one:.2f} of the time of one")


if __name__ == "__main__":
    main()
