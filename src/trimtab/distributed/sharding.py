"""Spread a backbone's blocks over all processes with FSDP. Embeddings and heads stay whole on each."""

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
    warnings.filterwarnings("ignore", ".*returned a view tensor")  # it matters only to one who writes to the view
    mesh = init_device_mesh(device.type, (ranks.world_size,))
    for block in blocks_of(backbone):
        _own_parameters(block)
        fully_shard(block, mesh=mesh, reshard_after_forward=True)
    fully_shard(backbone, mesh=mesh, ignored_params={each for each in backbone.parameters() if not is_sharded(each)})


def _own_parameters(block: nn.Module) -> None:
    """FSDP moves a parameter to the GPU in place, where a copy that shares it would keep it whole."""
    for module in block.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(parameter.data, parameter.requires_grad))


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def full_tensor(tensor: Tensor) -> Tensor:
    """All processes must call it together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like(model: Tensor, tensor: Tensor) -> Tensor:
    """A copy of a whole tensor, or of this process's shard of it."""
    tensor = tensor.to(model.device, copy=True)
    if not isinstance(model, DTensor):
        return tensor
    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)


def unshard(model: nn.Module) -> None:
    """Bring all weights to the CPU, to be saved. The model cannot run afterwards."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if is_sharded(parameter):
                setattr(module, name, nn.Parameter(full_tensor(parameter.detach()).cpu(), requires_grad=False))
    for parameter in model.parameters():
        parameter.data = parameter.data.cpu()
