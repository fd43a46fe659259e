"""Useful tokens a second on long, uneven responses: the built-in sampler beside `generate`.

A real model continues each prompt to the end of its paragraph, or for 256 tokens. Tokens after that end are not useful.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.resources import files

import torch

from trimtab.config.core import Generation
from trimtab.data.batching import pad
from trimtab.models.policy_files import base_policy
from trimtab.sampling.sampler import sample
from trimtab.training.randomness import generator

LONGEST, SAMPLES = 256, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--responses", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    settings = Generation(max_new_tokens=LONGEST, batch_size=flags.batch_size)
    policy = base_policy(flags.model, "{prompt}", settings, "auto")
    policy.add_end_tokens(policy.codec.tokens_ending_in("\n"))
    texts = (files("trimtab") / "starter/sentiment/prompts.txt").read_text().splitlines()
    prompts = [policy.codec.prompt(text) for text in texts for _ in range(SAMPLES)][: flags.responses]

    def ours(refill: bool) -> torch.Tensor:
        policy.generation = replace(settings, refill=refill)
        return sample(policy, prompts, generator(flags.seed)).mask.sum(1)

    def plain() -> torch.Tensor:
        torch.manual_seed(flags.seed)
        lengths, rules = [], {"max_new_tokens": LONGEST, "eos_token_id": policy.end_tokens, "pad_token_id": 0}
        for start in range(0, len(prompts), flags.batch_size):
            ids, mask = pad([each.ids for each in prompts[start : start + flags.batch_size]], policy.device, left=True)
            with policy.autocast():
                new = policy.lm.generate(ids, attention_mask=mask, do_sample=True, top_k=0, **rules)[:, ids.shape[1] :]
            ends = torch.isin(new, new.new_tensor(policy.end_tokens)).long()
            lengths.append((ends.cumsum(1) == ends).sum(1))  # the tokens that no end comes before
        return torch.cat(lengths)

    sample(policy, prompts[:1], generator(0))  # the first call also checks the model
    peer = report("generate", plain)
    for title, refill in (("built-in", False), ("built-in, refill", True)):
        print(f"  {report(title, lambda refill=refill: ours(refill)) / peer:.1f}x generate")


def report(title: str, work: Callable[[], torch.Tensor]) -> float:
    """Print and return the useful tokens a second. On a CPU those are seconds of processor time."""
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time
    started = clock()
    lengths = work().float().cpu()
    rate = float(lengths.sum()) / (clock() - started)
    spread = f"median {lengths.median():.0f}, mean {lengths.mean():.0f}, longest {lengths.max():.0f}"
    print(f"{title}: {rate:.0f} tokens a second (lengths: {spread})")
    return rate


if __name__ == "__main__":
    main()
