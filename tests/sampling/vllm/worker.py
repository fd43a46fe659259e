"""Trains with vLLM in several processes under torchrun, or in one, for test_pipeline.py to compare."""

import sys
from pathlib import Path

import torch

from tests.learners import learner_of
from tests.tiny import PLAIN, share_of_vowels
from trimtab.config.core import Generation
from trimtab.distributed import ranks
from trimtab.methods.rloo import RLOOSettings
from trimtab.models.policy_files import base_policy
from trimtab.tracking.events import Metrics
from trimtab.training.loop import train

CASES = {"plain": {}, "fsdp": {"fsdp": True}, "fsdp-lora": {"fsdp": True, "lora_rank": 2}}


def trained(model, case):
    """Return each step's metrics. Nine rows do not divide by two."""
    settings = RLOOSettings(
        steps=3, batch_size=9, samples_per_prompt=3, optimizer="sgd", learning_rate=0.1, **CASES[case]
    )
    policy, events = base_policy(model, "{prompt}", Generation(engine="vllm", max_new_tokens=4), "fp32", settings), []
    train(learner_of(policy, list(map(policy.codec.prompt, PLAIN)), share_of_vowels, settings), 0, events.append)
    steps = [event.values for event in events if isinstance(event, Metrics)]
    return [{name: step[name] for name in ("reward", "kl", "grad_norm", "sampler_gap")} for step in steps]


if __name__ == "__main__":
    with ranks.process_group():
        for case in CASES:
            steps = trained(sys.argv[1], case)
            if ranks.is_rank_zero():
                torch.save(steps, Path(sys.argv[2]) / case)
