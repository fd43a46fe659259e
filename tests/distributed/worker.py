"""Trains in several processes under torchrun, or in one, for test_processes.py to compare."""

import sys
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file

from tests.training.test_training import SETTINGS, Folders, build
from trimtab.distributed import ranks
from trimtab.distributed.sharding import is_sharded
from trimtab.tracking.events import Metrics
from trimtab.training.loop import train
from trimtab.versions import to_json

# Nine rows do not divide by two, and with minibatches of one row a process has none.
# SGD shows the gradient's scale, which Adam would hide.
UNEVEN = {"optimizer": "sgd", "learning_rate": 0.02, "max_grad_norm": None, "micro_batch_tokens": 20, "batch_size": 9}
OWN = {"rloo": {"samples_per_prompt": 3}, "grpo": {"samples_per_prompt": 3}, "ppo": {"kl_horizon": 9}}
CASES = {name: replace(settings, **UNEVEN | OWN.get(name, {})) for name, settings in SETTINGS.items()}
CASES["reward"] = replace(CASES["reward"], epochs=4, warmup_steps=0)
CASES["single-rows"] = replace(CASES["ppo"], minibatches=9, steps=1, epochs=1)
CASES |= {f"fsdp-{name}": replace(CASES[name], fsdp=True, max_grad_norm=0.5) for name in SETTINGS}
CASES["fsdp-lora"] = replace(CASES["fsdp-ppo"], lora_rank=2, gradient_checkpointing=True)
CASES["fsdp-adam"] = replace(CASES["fsdp-ppo"], optimizer="adam", learning_rate=1e-4)


def train_and_export(model, case, folder, precision="fp32"):
    (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    method, events = build(model, CASES[case], precision), []
    resumed_from = train(method, 0, events.append, Folders(folder / "checkpoints"))
    sharded = [any(map(is_sharded, network.parameters())) for network in method.networks()]
    assert set(sharded) == {CASES[case].fsdp and ranks.world_size > 1}
    (network := method.networks()[0]).make_plain()
    if ranks.is_rank_zero():
        state = dict(method.named_buffers()) | network.state_dict()
        save_file({key: value.cpu().clone() for key, value in state.items()}, folder / f"from-{resumed_from}")
        metrics = [event.values | {"step_seconds": 0} for event in events if isinstance(event, Metrics)]
        (folder / f"metrics-from-{resumed_from}").write_bytes(to_json({"metrics": metrics}))


if __name__ == "__main__":
    model, root = sys.argv[1], Path(sys.argv[2])
    with ranks.process_group():
        for case in [*CASES, "fsdp-adam"]:  # its second run resumes
            train_and_export(model, case, root / case)
        train_and_export(model, "fsdp-lora", root / "bf16", "bf16")
