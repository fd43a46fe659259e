"""Attention over packed rows. A GPU uses a dense mask while they are short, and flex attention's block mask after.

A dense mask grows with the square of a row's length, and so does the work under it. A block mask lists the tiles of
128 by 128 tokens in which any token sees another, and the kernel visits only those. A CPU takes one sequence at a time.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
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
SHORT_TOKENS = 32  # sequences of up to so many are faster under one mask than with a call each
PRODUCT_TOKENS = 1024  # the longest sequence for plain products, which hold all its scores
QUERIES_AT_ONCE = 128  # of those; the keys that come after them are skipped
EITHER_MASK = "trimtab"  # the name of `_attend` in transformers' registry


class Fork(NamedTuple):
    """One sequence of a row."""

    shared: int  # how many of its first tokens are those of the sequence before
    own: int  # how many follow


class Visibility(NamedTuple):
    """A row is a tree in depth-first order. So a token is seen from its own column up to where its subtree ends."""

    ends: Tensor  # [rows, length]

    def dense_mask(self, dtype: torch.dtype) -> Tensor:
        """Return the additive attention mask, [rows, 1, query, key]. Padding sees itself."""
        key = torch.arange(self.ends.shape[1], device=self.ends.device)
        visible = (key <= key[:, None]) & (key[:, None] < self.ends.maximum(key + 1)[:, None])
        return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)[:, None]

    def block_mask(self) -> BlockMask:
        """Return the block mask of a single row of whole blocks. `create_block_mask` would test every pair."""
        ends = self.ends[0].int()
        columns = torch.arange(len(ends), dtype=torch.int32, device=ends.device)

        def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key])

        first, last = ((bound - columns[::BLOCK, None]).clamp(0, BLOCK) for bound in (columns, ends))
        pairs = (last - first).unflatten(1, (-1, BLOCK)).sum(2)  # in each tile
        full = pairs == BLOCK**2
        return BlockMask.from_kv_blocks(*_listed((pairs > 0) & ~full), *_listed(full), BLOCK, mask_mod)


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
    # A prefix with two tails, which makes full, partial and empty tiles.
    visibility = Visibility(torch.where((columns >= 160) & (columns < 320), 320, 3 * BLOCK))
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
    if forks := options.get("forks"):
        attended = by_forks(query, key, value, forks, options.get("scaling"))
    elif isinstance(attention_mask, BlockMask):
        attended = flex(query, key, value, attention_mask, options.get("scaling")).transpose(1, 2).contiguous()
    else:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    return attended, None


def by_forks(query: Tensor, key: Tensor, value: Tensor, forks: list[Fork], scale: float | None = None) -> Tensor:
    """Take [1, heads, length, head width], and return [1, length, heads, head width]."""
    key = key - key.detach().mean(2, keepdim=True)  # softmax ignores this shift, which would waste bf16's precision
    pieces = (each.to(value.dtype).split([fork.own for fork in forks], 2) for each in (query, key, value))
    keys = values = value[:, :, :0].detach()
    outputs: list[Tensor] = []
    for (shared, _), queries, own_keys, own_values in zip(forks, *pieces, strict=True):
        keys, values = torch.cat([keys[:, :, :shared], own_keys], 2), torch.cat([values[:, :, :shared], own_values], 2)
        attend = by_products if has_slow_kernel(value.dtype) and keys.shape[2] <= PRODUCT_TOKENS else _fused
        outputs += attend(queries, keys, values, scale or query.shape[-1] ** -0.5)
    return torch.cat([output.transpose(1, 2) for output in outputs], 1)


def has_slow_kernel(dtype: torch.dtype) -> bool:
    """In bf16 on a CPU without AMX, torch's fused attention takes three times as long as plain products."""
    return dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported()


def by_products(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Iterator[Tensor]:
    """Yield the output in parts. The queries are those of the last tokens."""
    _, key_heads, seen, head_width = keys.shape
    seen -= queries.shape[2]
    for part in queries.split(QUERIES_AT_ONCE, 2):
        seen += part.shape[2]
        # The heads that share a key pose as more of its tokens, so that it is not copied.
        mask = _causal_mask(part, seen).repeat(part.shape[1] // key_heads, 1)
        scores = torch.baddbmm(mask, part.reshape(key_heads, -1, head_width), keys[0, :, :seen].mT, alpha=scale)
        yield (scores.softmax(-1) @ values[0, :, :seen]).view(part.shape)


def _fused(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Iterator[Tensor]:
    """The kernel's own causal mask starts at the first token. Given every token's query, it needs no other."""
    shared, attend = keys.shape[2] - queries.shape[2], partial(F.scaled_dot_product_attention, enable_gqa=True)
    if shared > queries.shape[2]:
        yield attend(queries, keys, values, _causal_mask(queries, keys.shape[2]), scale=scale)
    else:
        yield attend(F.pad(queries, (0, 0, shared, 0)), keys, values, is_causal=True, scale=scale)[:, :, shared:]


def _causal_mask(queries: Tensor, seen: int) -> Tensor:
    return queries.new_full([queries.shape[2], seen], -torch.inf).triu_(seen - queries.shape[2] + 1)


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
