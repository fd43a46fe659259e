"""Shard a backbone's transformer blocks with FSDP. Embeddings and heads are replicated on every rank."""

import warnings

import torch
from torch import Tensor, nn
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from trimtab.distributed import ranks


def blocks_of(backbone: nn.Module) -> list[nn.Module]:
    return [module for module in backbone.modules() if isinstance(module, GradientCheckpointingLayer)]


def shard(backbone: nn.Module, device: torch.device) -> None:
    warnings.filterwarnings("ignore", ".*returned a view tensor")  # harmless, since no view is modified in place
    mesh = init_device_mesh(device.type, (ranks.world_size,))
    for block in blocks_of(backbone):
        _unshare_parameters(block)
        fully_shard(block, mesh=mesh, reshard_after_forward=True)
    fully_shard(backbone, mesh=mesh, ignored_params={each for each in backbone.parameters() if not is_sharded(each)})


def _unshare_parameters(block: nn.Module) -> None:
    """Give the block its own Parameter objects. FSDP moves them in place, which would move a copy's too."""
    for module in block.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(parameter.data, parameter.requires_grad))


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def full_tensor(tensor: Tensor) -> Tensor:
    """Return the unsharded tensor. This is a collective call, so every rank must make it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like(like: Tensor, tensor: Tensor) -> Tensor:
    """Return a copy of the unsharded `tensor`, on the device of `like` and sharded in the same way."""
    tensor = tensor.to(like.device, copy=True)
    if not isinstance(like, DTensor):
        return tensor
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def unshard(model: nn.Module) -> None:
    """Gather all weights on the CPU for saving. The model cannot run afterwards."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if is_sharded(parameter):
                setattr(module, name, nn.Parameter(full_tensor(parameter.detach()).cpu(), requires_grad=False))
    for parameter in model.parameters():
        parameter.data = parameter.data.cpu()
