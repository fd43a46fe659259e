"""Attention over packed rows: with a dense mask while they are short, and with flex attention's block mask after.

A dense mask grows with the square of a row's length, and so does the work under it. A block mask lists the tiles of
128 by 128 tokens in which any token sees another, and the kernel visits only those.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from trimtab.models.agreement import BF16_TOLERANCE, FP32_TOLERANCE, disagreement, warn_of_fallback

DENSE_TOKENS = 1024  # the longest row that is worth a dense mask
BLOCK = 128
WIDE_HEAD = 64  # narrower heads have too little work for the kernel to matter
PRODUCT_TOKENS = 512  # the longest row for plain products, which hold all its scores
EITHER_MASK = "trimtab"  # the name of `_attend` in transformers' registry


class Visibility(NamedTuple):
    """A token sees its prefix, and its own segment up to itself. These are columns, each [rows, length]."""

    prefix_start: Tensor
    prefix_stop: Tensor
    segment_start: Tensor

    def dense_mask(self, dtype: torch.dtype) -> Tensor:
        """Return the additive attention mask, [rows, 1, query, key]."""
        columns = torch.arange(self.segment_start.shape[1], device=self.segment_start.device)
        prefix_start, prefix_stop, segment_start = (bound[:, :, None] for bound in self)
        visible = _sees(prefix_start, prefix_stop, segment_start, columns[:, None], columns)
        return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)[:, None]

    def block_mask(self) -> BlockMask:
        """Return the block mask of a single row of whole blocks. `create_block_mask` would test every pair."""
        prefix_start, prefix_stop, segment_start = (bound[0].int() for bound in self)
        length = len(segment_start)
        columns = torch.arange(length, dtype=torch.int32, device=segment_start.device)

        def pairs_by_tile(start: Tensor, stop: Tensor) -> Tensor:
            first, last = ((bound[:, None] - columns[::BLOCK]).clamp(0, BLOCK) for bound in (start, stop))
            return (last - first).unflatten(0, (-1, BLOCK)).sum(1)

        def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return _sees(prefix_start[query], prefix_stop[query], segment_start[query], query, key)

        pairs = pairs_by_tile(prefix_start, prefix_stop) + pairs_by_tile(segment_start, columns + 1)
        full = pairs == BLOCK**2
        return BlockMask.from_kv_blocks(*_listed((pairs > 0) & ~full), *_listed(full), BLOCK, mask_mod)


def _sees(prefix_start: Tensor, prefix_stop: Tensor, segment_start: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return ((prefix_start <= key) & (key < prefix_stop)) | ((segment_start <= key) & (key <= query))


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the number of marked tiles in each row, and their columns, which come first."""
    marks = tiles.int()[None, None]
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()


def has_flex_kernel(backbone: PreTrainedModel) -> bool:
    """Return whether the model can train under a block mask. On a CPU, flex attention has no backward pass."""
    uses_sdpa = backbone.config._attn_implementation in ("sdpa", EITHER_MASK)
    return backbone.device.type == "cuda" and backbone._supports_flex_attn and uses_sdpa


@cache
def flex_works(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    """Compare the kernel's output and gradients with those under a dense mask. It needs a C compiler, for one."""
    columns = torch.arange(3 * BLOCK, device=device)[None]
    starts = columns // 160 * 160  # a prefix with two tails, which makes full, partial and empty tiles
    visibility = Visibility(0 * starts, starts.clamp(max=160), starts)
    noise = torch.randn(3, 1, 2, 3 * BLOCK, head_width, generator=torch.Generator().manual_seed(0))

    def outcome(attend: Callable[..., Tensor], mask: object) -> Tensor:
        inputs = noise.to(device, dtype).requires_grad_()
        with torch.enable_grad():
            output = attend(*inputs, mask)
            return torch.cat([output.detach()[None], *torch.autograd.grad(output.square().sum(), inputs)])

    plain = outcome(F.scaled_dot_product_attention, visibility.dense_mask(dtype))
    tolerance = FP32_TOLERANCE if dtype == torch.float32 else BF16_TOLERANCE
    if fault := disagreement(lambda: outcome(flex, visibility.block_mask()), plain, tolerance):
        warn_of_fallback("Flex attention", fault, "dense masks")
    return not fault


def choose_kernel_by_mask(backbone: PreTrainedModel) -> None:
    """Let the mask's type choose the kernel. A switch for one pass would be over before its blocks are recomputed."""
    AttentionInterface.register(EITHER_MASK, _attend)
    AttentionMaskInterface.register(EITHER_MASK, AttentionMaskInterface()["sdpa"])
    backbone.config._attn_implementation = EITHER_MASK


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    is_short_packed_row = isinstance(attention_mask, Tensor) and attention_mask.is_floating_point()
    is_short_packed_row &= 1 < query.shape[2] <= PRODUCT_TOKENS
    if isinstance(attention_mask, BlockMask):
        attend: Callable[..., Tensor] = flex
    elif is_short_packed_row and has_slow_kernel(value.device, value.dtype, value.shape[-1]):
        attend = by_products
    else:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    return attend(query, key, value, attention_mask, options.get("scaling")).transpose(1, 2).contiguous(), None


def has_slow_kernel(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    """In bf16 on a CPU without AMX, torch's fused attention takes up to three times as long as plain products."""
    is_bf16_on_cpu = device.type == "cpu" and dtype == torch.bfloat16
    return is_bf16_on_cpu and head_width >= WIDE_HEAD and not torch.cpu._is_amx_tile_supported()


def by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None = None) -> Tensor:
    """Return the attention's output under an additive mask. The others are [rows, heads, length, head width]."""
    key = key - key.detach().mean(2, keepdim=True)  # softmax ignores this shift, which would waste bf16's precision
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    scores = query * (scale or query.shape[-1] ** -0.5) @ key.mT
    return (scores + mask.to(scores.dtype)).softmax(-1) @ value


def flex(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None = None) -> Tensor:
    """Return the attention's output. All tensors are [1, heads, length, head width]."""
    # Rotary embeddings upcast the queries and keys. The kernel's own grouping needs a power of two, so heads repeat.
    query, key = query.to(value.dtype), key.to(value.dtype)
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    # Past its limit of 8 variants, torch would stop compiling, and then hold all the scores.
    with torch._dynamo.config.patch(recompile_limit=64), torch.autocast(query.device.type, enabled=False):
        return flex_kernel()(query.contiguous(), key, value, block_mask=mask, scale=scale)


@cache
def flex_kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention)
