"""No token attends to what the last block's MLP gives. So that MLP need run only where a final state is wanted."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trimtab.distributed.sharding import blocks_of

LEAST_SAVING = 2**25  # in skipped tokens times the width squared; below it, picking tokens out costs as much


@contextmanager
def last_mlp_only_at(wanted: list[int], tokens: int, backbone: PreTrainedModel) -> Iterator[None]:
    """Within it, only the final states at `wanted` are right. These are indices into the batch's flattened tokens."""
    block, distinct = blocks_of(backbone)[-1], sorted(set(wanted))
    is_recomputed = "forward" in vars(block)  # gradient checkpointing would run it again when the hooks are gone
    if is_recomputed or (tokens - len(distinct)) * backbone.config.hidden_size**2 < LEAST_SAVING:
        yield
        return
    index, shapes = torch.tensor(distinct, device=backbone.device), []

    def pick(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        shapes.append(inputs[0].shape)
        return inputs[0].flatten(0, 1).index_select(0, index)

    def put_back(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output.new_zeros(tokens, output.shape[-1]).index_copy(0, index, output).view(shapes.pop())

    mlp = block.get_submodule("mlp")
    with mlp.register_forward_pre_hook(pick), mlp.register_forward_hook(put_back):
        yield
