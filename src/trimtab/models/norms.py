"""Spare a pass in bf16 most of its detours through fp32, in the families whose blocks are Llama's."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")


def streamline(backbone: PreTrainedModel) -> None:
    """Under autocast, a block's norms then give bf16, and so do the rotary embeddings, as in a model loaded in bf16."""
    if backbone.config.model_type not in LLAMA_LIKE:
        return
    backbone.rotary_emb.register_forward_hook(_rounded_waves)
    for block in backbone.layers:
        for norm in (block.input_layernorm, block.post_attention_layernorm):
            norm.__class__ = _rounding(norm.__class__)


def _rounded_waves(module: nn.Module, inputs: Any, waves: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(wave.bfloat16() for wave in waves) if torch.is_autocast_enabled(waves[0].device.type) else waves


@cache
def _rounding(kind: Any) -> type:
    def forward(self: Any, states: Tensor) -> Tensor:
        if states.dtype == torch.float32 and torch.is_autocast_enabled(states.device.type):
            return RoundedRMSNorm.apply(states, self.weight, self.variance_epsilon)
        return kind.forward(self, states)

    return type(kind.__name__, (kind,), {"forward": forward})


class RoundedRMSNorm(torch.autograd.Function):
    """RMSNorm in fp32, rounded once to bf16. Autocast would round it again for each layer that reads it."""

    @staticmethod
    def forward(context: Any, states: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        scale = length.square_().div_(len(gain)).add_(epsilon).rsqrt_()
        context.save_for_backward(states, scale, gain)
        return (states * scale).mul_(gain).bfloat16()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        states, scale, gain = context.saved_tensors
        scaled = gradient.float().mul_(scale)
        product = scaled * states
        of_gain = product.flatten(0, -2).sum(0)
        along_states = product.mul_(gain).sum(-1, keepdim=True).mul_(scale.square() / len(gain))
        return scaled.mul_(gain).addcmul_(states, along_states, value=-1), of_gain, None
