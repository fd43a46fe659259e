"""Shard the matrices of a backbone's transformer blocks with FSDP. Embeddings, heads and norms are replicated.

A model that will be sharded is loaded in its checkpoint's precision, which leaves its weights memory-mapped. As long
as nothing casts, copies or runs its matrices before `shard`, each rank reads only its own rows from the disk.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from trimtab.config.core import MemorySettings
from trimtab.distributed import ranks


def is_wanted(memory_settings: MemorySettings) -> bool:
    return bool(memory_settings.fsdp) and ranks.world_size > 1


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def matrices_of(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that FSDP shards."""
    return {parameter for block in blocks_of(model) for parameter in block.parameters() if parameter.ndim > 1}


def aliases(model: nn.Module) -> dict[int, nn.Parameter]:
    """Return a memo for `deepcopy`, under which a copy's matrices stay in the same mapped file until it is sharded."""
    return {id(matrix): nn.Parameter(matrix.data, matrix.requires_grad) for matrix in matrices_of(model)}


def shard(backbone: nn.Module, device: torch.device, bf16: bool = False, fixed: Iterable[Tensor] = ()) -> None:
    """Give each rank its rows of every matrix. They become fp32, but for those that are `fixed` and never change."""
    warnings.filterwarnings("ignore", ".*returned a view tensor")  # harmless, since no view is modified in place
    mesh, fixed = init_device_mesh(device.type, (ranks.world_size,)), set(fixed)
    # Autocast would round the matrices to bf16 anyway. Doing so first halves what the ranks send and hold.
    gathered_as = torch.bfloat16 if bf16 else torch.float32
    precision = MixedPrecisionPolicy(gathered_as, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in blocks_of(backbone):
        matrices = matrices_of(block)
        stored = {name: parameter for name, parameter in block.named_parameters() if parameter in matrices}
        for name, matrix in stored.items():
            dtype = torch.float32 if matrix not in fixed else torch.bfloat16 if bf16 else matrix.dtype
            _replace(block, name, torch.empty_like(matrix, device="meta", dtype=dtype))
        replicated = set(block.parameters()) - matrices_of(block)
        fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=precision, ignored_params=replicated)
        shards = {name: _filled(block.get_parameter(name), matrix, device) for name, matrix in stored.items()}
        block.load_state_dict(shards, strict=False, assign=True)
    fully_shard(backbone, mesh=mesh, ignored_params={each for each in backbone.parameters() if not is_sharded(each)})


@contextmanager
def gathered_weights(model: nn.Module) -> Iterator[None]:
    """Hold whole weights on every rank, so that forward passes need no other rank. FSDP would gather for each pass.

    Every rank must enter it, and run the model at least once or not at all as the others do, without gradients.
    It does nothing to a model that is not sharded, or is gathered already.
    """
    blocks = [
        each for each in blocks_of(model) if isinstance(each, FSDPModule) and any(map(is_sharded, each.parameters()))
    ]
    for block in blocks:
        block.set_reshard_after_forward(False)
        block.unshard()
    try:
        yield
    finally:
        for block in blocks:
            block.set_reshard_after_forward(True)
            block.reshard()


def unshard(model: nn.Module) -> None:
    """Gather all weights on rank 0's CPU, for saving. Other ranks keep only their shapes, and no rank can run it."""
    for name in [name for name, parameter in model.named_parameters() if is_sharded(parameter)]:
        whole = full_tensor(model.get_parameter(name).detach())
        _replace(model, name, whole.to("cpu" if ranks.is_rank_zero() else "meta"))
    for parameter in model.parameters():
        if not parameter.is_meta:
            parameter.data = parameter.data.cpu()


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def full_tensor(tensor: Tensor) -> Tensor:
    """Return the unsharded tensor. This is a collective call, so every rank must make it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local_tensor(tensor: Tensor) -> Tensor:
    """Return the part of a tensor that this rank holds."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def rows_per_rank(length: int, world_size: int) -> int:
    """FSDP splits a matrix as torch.chunk does, so the last ranks may get fewer rows, or none."""
    return -(-length // world_size)


def own_rows(length: int) -> range:
    rows = rows_per_rank(length, ranks.world_size)
    return range(length)[ranks.rank * rows : (ranks.rank + 1) * rows]


@torch.no_grad()
def _filled(like: Tensor, whole: Tensor, device: torch.device) -> Tensor:
    """Return a tensor that is sharded as `like` is, and holds this rank's rows of `whole`."""
    rows, sharded = own_rows(len(whole)), torch.empty_like(like, device=device)
    local_tensor(sharded).copy_(whole[rows.start : rows.stop])
    return sharded


def _replace(model: nn.Module, name: str, value: Tensor) -> None:
    """Put in a new Parameter. The old one may be shared with a copy of the model, which must keep it."""
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, nn.Parameter(value, model.get_parameter(name).requires_grad))
