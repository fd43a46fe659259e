"""Trains in several processes or in one, for test_processes.py to compare."""

import tempfile
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from tests.training.test_training import SETTINGS, build
from trimtab.distributed import ranks
from trimtab.distributed.sharding import blocks_of, full_tensor, is_sharded, local_tensor, matrices_of
from trimtab.models import packing
from trimtab.runtime.checkpoints import StoredCheckpoints
from trimtab.sampling.sampler import sample
from trimtab.store.artifacts import Store
from trimtab.tracking.events import Metrics
from trimtab.tracking.history import History
from trimtab.training.loop import train
from trimtab.training.randomness import generator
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
CASES["fsdp-fallback"] = replace(CASES["fsdp-reward"], epochs=1)


def train_and_export(model, case, folder, precision="fp32"):
    """The folder is also the store. Ranks share nothing else."""
    method, events = build(model, CASES[case], precision), []
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(StoredCheckpoints(Store(str(folder)), "key", Path(scratch), History())) as checkpoints,
        _with_wrong_fast_paths() if case == "fsdp-fallback" and ranks.rank == 1 else nullcontext(),
    ):
        resumed_from = train(method, 0, events.append, checkpoints)
        checkpoints.wait()
    sharded = [any(map(is_sharded, network.parameters())) for network in method.networks()]
    assert set(sharded) == {bool(CASES[case].fsdp) and ranks.world_size > 1}
    if case == "fsdp-fallback" and ranks.world_size > 1:
        assert method.model.fast_paths.layout is packing.plain_states
    (network := method.networks()[0]).make_plain()
    assert any(each.is_meta for each in network.parameters()) == (any(sharded) and not ranks.is_rank_zero())
    if ranks.is_rank_zero():
        folder.mkdir(parents=True, exist_ok=True)
        state = dict(method.named_buffers()) | network.state_dict()
        save_file({key: value.cpu().clone() for key, value in state.items()}, folder / f"from-{resumed_from}")
        metrics = [event.values | {"step_seconds": 0} for event in events if isinstance(event, Metrics)]
        (folder / f"metrics-from-{resumed_from}").write_bytes(to_json({"metrics": metrics}))
    ranks.barrier()


def train_all(model, half_model, root):
    for case in [*CASES, "fsdp-adam"]:  # its second run resumes
        train_and_export(model, case, root / case)
    train_and_export(model, "fsdp-lora", root / "bf16", "bf16")
    for case in ("fsdp-rloo", "fsdp-lora"):
        train_and_export(half_model, case, root / f"half-{case}")


def load_and_sample(half_model):
    method = build(half_model, CASES["fsdp-rloo"])
    policy, reference = (matrices_of(network) for network in method.networks())
    assert {each.dtype for each in policy} == {torch.bfloat16}, "none was cast before sharding"
    assert {each.data_ptr() for each in policy} == {each.data_ptr() for each in reference}, "nor copied"
    for network in method.networks():
        network.shard()
    assert all(ranks.world_size * local_tensor(each).numel() == each.numel() for each in matrices_of(method))
    _check_dither(half_model)

    prompts = [method.policy.codec.prompt(text) for text in ("the food", "we", "it was very")]
    sample(method.policy, prompts, generator(0))  # the first use checks the fast paths
    with patch.object(_fsdp_param_group, "foreach_all_gather", wraps=_fsdp_param_group.foreach_all_gather) as gather:
        assert sample(method.policy, prompts, generator(0)).mask.sum(1).max() > 1
    assert gather.call_count == len(blocks_of(method.policy))
    assert all(map(is_sharded, matrices_of(method))), "whole weights are freed afterwards"


def _check_dither(half_model):
    sharded, whole = (build(half_model, CASES[case], "bf16").policy for case in ("fsdp-rloo", "rloo"))
    for network in (sharded, whole):
        network.shard()
        network.dither()
    for (name, part), wanted in zip(sharded.named_parameters(), whole.parameters(), strict=True):
        assert torch.equal(full_tensor(part).cpu(), wanted.cpu()), name


def _with_wrong_fast_paths():
    last_layer = packing._last_layer
    return patch.object(packing, "_last_layer", lambda *arguments: 2 * last_layer(*arguments))
