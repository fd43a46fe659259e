"""The forward pass of a Llama-like model, written for sampling, with half of transformers' operations or fewer.

Projections that share an input are one product. Adapters stay beside their matrices, as two small products for all of
those: merged, they would need a copy of the model, and bf16 would round their small updates away.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trimtab.models.policy import Policy
from trimtab.models.reordering import Product, is_worth_reordering, reordered_linear


class LeanBackbone:
    """It may hold copies of the weights, so make a new one when those change."""

    def __init__(self, policy: Policy) -> None:
        self.backbone = policy.backbone
        self.blocks = [_Block(block, policy) for block in self.backbone.layers]

    def __call__(self, ids: Tensor, columns: Tensor, positions: Tensor, mask: Tensor, cache: Tensor) -> Tensor:
        states = self.backbone.embed_tokens(ids)
        cos, sin = (wave[:, None] for wave in self.backbone.rotary_emb(states, positions))
        # With the sign of its first half turned, a rotation needs only a roll.
        sin = torch.cat([-sin[..., : sin.shape[-1] // 2], sin[..., sin.shape[-1] // 2 :]], -1)
        places = columns[:, None, :, None].expand(len(ids), cache.shape[2], -1, cache.shape[4])
        states, layers = states.flatten(0, 1), cache.unbind()
        for block, keys, values in zip(self.blocks, layers[::2], layers[1::2], strict=True):
            states = block(states, cos, sin, places, mask, keys, values)
        return _Norm(self.backbone.norm)(states).unflatten(0, ids.shape)


class _Block:
    def __init__(self, block: Any, policy: Policy) -> None:
        attention, mlp, config = block.self_attn, block.mlp, policy.backbone.config
        self.heads, self.key_heads = config.num_attention_heads, config.num_key_value_heads
        self.dtype, self.scale, self.activation = policy.product_dtype, attention.scaling, mlp.act_fn
        self.attention_norm, self.mlp_norm = _Norm(block.input_layernorm), _Norm(block.post_attention_layernorm)
        self.query_key_value = _joined([attention.q_proj, attention.k_proj, attention.v_proj], policy)
        self.gate_up = _joined([mlp.gate_proj, mlp.up_proj], policy)
        self.out, self.down = _joined([attention.o_proj], policy), _joined([mlp.down_proj], policy)
        self.head_norm: _Norm | None = None
        if hasattr(attention, "q_norm"):
            gains = [attention.q_norm.weight] * self.heads + [attention.k_norm.weight] * self.key_heads
            self.head_norm = _Norm(attention.q_norm, torch.stack(gains)[:, None])

    def __call__(
        self, states: Tensor, cos: Tensor, sin: Tensor, places: Tensor, mask: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """`states` are [rows * tokens, width], and the cache's are [rows, key heads, columns, head width]."""
        rows, _, tokens, head_width = places.shape
        heads = self.query_key_value(self.attention_norm(states).to(self.dtype))
        heads = _by_head(heads, rows, tokens, head_width)
        rotated, value = heads.split([self.heads + self.key_heads, self.key_heads], 1)
        if self.head_norm:
            rotated = self.head_norm(rotated.to(states.dtype))
        rotated = (rotated * cos).addcmul_(rotated.roll(head_width // 2, -1), sin).to(self.dtype)
        query, key = rotated.split([self.heads, self.key_heads], 1)
        attended = self._attend(query, keys.scatter_(2, places, key), values.scatter_(2, places, value), mask)
        states = states + self.out(attended.reshape(len(states), -1))
        gate, up = self.gate_up(self.mlp_norm(states).to(self.dtype)).chunk(2, -1)
        return states + self.down(self.activation(gate) * up)

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        rows, _, tokens, head_width = query.shape
        if tokens == 1:  # the heads that share a key pose as its tokens, so the cache is read once and never copied
            query = query.view(rows, self.key_heads, -1, head_width)
            return F.scaled_dot_product_attention(query, keys, values, mask, scale=self.scale)
        keys, values = (each.repeat_interleave(self.heads // self.key_heads, 1) for each in (keys, values))
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=self.scale).transpose(1, 2)


def _by_head(joined: Tensor, rows: int, tokens: int, head_width: int) -> Tensor:
    """Return [rows, heads, tokens, head width]."""
    if tokens == 1:
        return joined.view(rows, -1, 1, head_width)
    return joined.view(rows, tokens, -1, head_width).transpose(1, 2)


class _Norm:
    """RMSNorm."""

    def __init__(self, norm: Any, gain: Tensor | None = None) -> None:
        gain = norm.weight if gain is None else gain
        # It divides by the length of a vector, which is its root mean square times this.
        root = gain.shape[-1] ** 0.5
        self.gain, self.least = gain * root, gain.new_full([], norm.variance_epsilon**0.5 * root)

    def __call__(self, states: Tensor) -> Tensor:
        return (states / torch.linalg.vector_norm(states, dim=-1, keepdim=True).hypot_(self.least)).mul_(self.gain)


def _joined(layers: list[Any], policy: Policy) -> Product:
    """Return the function from an input to the outputs of these linear layers, side by side."""
    product = _matrices([getattr(layer, "base_layer", layer) for layer in layers], policy)
    if not policy.adapted or layers[0].disable_adapters:
        return product
    [name], dtype = layers[0].active_adapters, policy.product_dtype
    down = torch.cat([layer.lora_A[name].weight for layer in layers]).to(dtype).T
    up = torch.block_diag(*(layer.lora_B[name].weight * layer.scaling[name] for layer in layers)).to(dtype).T
    return lambda inputs: product(inputs).addmm_(inputs @ down, up)


def _matrices(layers: list[Any], policy: Policy) -> Product:
    """Matrices are joined only where they would be copied anyway, for a CPU's kernels or by autocast."""
    first = layers[0].weight if isinstance(layers[0], nn.Linear) else None  # a quantized one has none
    reorders = first is not None and is_worth_reordering(first, policy.backbone, policy.bf16)
    if not (reorders or (first is not None and first.requires_grad and policy.bf16)):
        return layers[0] if len(layers) == 1 else lambda inputs: torch.cat([layer(inputs) for layer in layers], -1)
    weight = torch.cat([layer.weight.to(policy.product_dtype) for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).to(weight.dtype)
    return reordered_linear(weight, bias, policy.bf16) if reorders else lambda inputs: F.linear(inputs, weight, bias)
