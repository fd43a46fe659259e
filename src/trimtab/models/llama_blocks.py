"""In the families whose blocks are Llama's, spare a pass most casts, and much of what it keeps for backward."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")


def streamline(backbone: PreTrainedModel) -> None:
    """Under autocast, the norms and rotary embeddings then give bf16. The MLPs recompute their activations."""
    if backbone.config.model_type not in LLAMA_LIKE:
        return
    backbone.rotary_emb.register_forward_hook(_rounded_waves)
    for block in backbone.layers:
        for norm in (block.input_layernorm, block.post_attention_layernorm):
            norm.__class__ = _rounding(norm.__class__)
        block.mlp.__class__ = _recomputing(block.mlp.__class__)


def _rounded_waves(module: nn.Module, inputs: Any, waves: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(wave.bfloat16() for wave in waves) if torch.is_autocast_enabled(waves[0].device.type) else waves


@cache
def _rounding(kind: Any) -> type:
    def forward(self: Any, states: Tensor) -> Tensor:
        if states.dtype == torch.float32 and torch.is_autocast_enabled(states.device.type):
            return RoundedRMSNorm.apply(states, self.weight, self.variance_epsilon)
        return kind.forward(self, states)

    return type(kind.__name__, (kind,), {"forward": forward})


@cache
def _recomputing(kind: Any) -> type:
    def forward(self: Any, states: Tensor) -> Tensor:
        def down(gate: Tensor, up: Tensor) -> Tensor:
            return self.down_proj(self.act_fn(gate) * up)

        gate, up = self.gate_proj(states), self.up_proj(states)
        # Recomputing stops before a plain layer's product. With an adapter, it would repeat that.
        is_cheap = gate.requires_grad and type(self.down_proj) is nn.Linear
        return checkpoint(down, gate, up, use_reentrant=False, preserve_rng_state=False) if is_cheap else down(gate, up)

    return type(kind.__name__, (kind,), {"forward": forward})


class RoundedRMSNorm(torch.autograd.Function):
    """RMSNorm in fp32, rounded once to bf16. Autocast would round it again for each layer that reads it."""

    @staticmethod
    def forward(context: Any, states: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        scale = length.square_().div_(len(gain)).add_(epsilon).rsqrt_()
        unit = states * scale
        context.save_for_backward(unit.bfloat16() if any(context.needs_input_grad) else None, scale, gain)
        return unit.mul_(gain).bfloat16()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, scale, gain = context.saved_tensors
        unit, gradient = unit.float(), gradient.float()
        product = (gradient * unit).flatten(0, -2)
        along_unit = (product @ gain).view_as(scale) / len(gain)
        return gradient.mul_(gain).addcmul_(unit, along_unit, value=-1).mul_(scale), product.sum(0), None
