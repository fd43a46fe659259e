"""Compute logits and log-probabilities in chunks, never holding a [batch, length, vocabulary] tensor."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from trimtab.models.families import backbone_of
from trimtab.models.half_precision import Centred, row_chunks
from trimtab.models.hardware import at_least_fp32, autocast
from trimtab.models.reordering import is_worth_reordering, reordered_linear
from trimtab.models.token_rows import rows_of, with_rows

CHUNK_LOGITS = 2**25  # 128 MB in fp32
FEW_ROWS = 64
OFFSET_STRIDE = 16
SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")  # as families name it

Head = Callable[[Tensor], Tensor]  # from states to logits, which may be in half precision


def output_head(lm: PreTrainedModel, bf16: bool, decoding: bool = False) -> Head:
    """Return the model's LM head as a function. Its logits may be shifted by a constant at each position."""
    layer, config = lm.get_output_embeddings(), lm.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    scale *= getattr(config, "lm_head_multiplier", 1)
    cap = next(filter(None, (getattr(config, name, None) for name in SOFT_CAPS)), None)
    weight = layer.weight
    if bf16 and not cap:
        # GPT-2's logits share a large offset that would waste bf16's precision. Softmax ignores it, so remove it.
        # A CPU would copy all half-precision rows to fp32 for their mean, and some rows show the offset as well.
        rows = weight[::OFFSET_STRIDE] if weight.itemsize == 2 else weight
        weight = Centred.apply(weight, rows.detach().mean(0))
    if decoding and not (bf16 and cap) and is_worth_reordering(layer.weight, lm, bf16):
        return _scaled(_with_token_rows(reordered_linear(weight, layer.bias, bf16), layer), scale, cap)

    if weight is layer.weight and weight.itemsize == 2:  # the layer upcasts a few rows at a time
        return _scaled(layer, scale, cap)

    def project(states: Tensor) -> Tensor:
        return _linear(states.to(weight.dtype), weight, None if layer.bias is None else layer.bias.to(weight.dtype))

    return _scaled(_with_token_rows(project, layer), scale, cap)


def _with_token_rows(project: Head, layer: nn.Module) -> Head:
    """A product with the layer's weight leaves out the rows that LoRA trains."""
    rows = rows_of(layer)
    return (lambda states: with_rows(project(states), states, rows)) if rows else project


def _scaled(project: Head, scale: float, cap: float | None) -> Head:
    def head(states: Tensor) -> Tensor:
        logits = at_least_fp32(project(states)) * scale
        return cap * torch.tanh(logits / cap) if cap else logits

    return head if cap or scale != 1 else project


def own_head(lm: PreTrainedModel, bf16: bool) -> Head:
    """Return whatever the model's own `forward` does after its backbone, for a head that `output_head` gets wrong."""
    backbone = backbone_of(lm)

    def head(states: Tensor) -> Tensor:
        shell, given = copy(lm), _GivenStates(backbone, states[None])
        shell._modules = {name: given if module is backbone else module for name, module in lm._modules.items()}
        with autocast(states.device, bf16):
            ids = states.new_zeros(1, len(states), dtype=torch.long)
            return at_least_fp32(shell(input_ids=ids, use_cache=False).logits[0])

    return head


class _GivenStates:
    """Stands in for a backbone, and returns states that are already computed."""

    def __init__(self, backbone: nn.Module, states: Tensor) -> None:
        self.backbone, self.states = backbone, states

    def __call__(self, *_: Any, **__: Any) -> BaseModelOutput:
        return _OnlyStates(last_hidden_state=self.states)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backbone, name)


class _OnlyStates(BaseModelOutput):
    """An output whose other fields, which differ by family, are all None."""

    def __getattr__(self, name: str) -> None:
        return None


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if len(states) <= FEW_ROWS and states.is_cpu and states.dtype == torch.float32 and bias is None:
        return (weight @ states.T).T.contiguous()  # MKL takes a third less time with the operands in this order
    return F.linear(states, weight, bias)


def token_logprobs(head: Head, states: Tensor, tokens: Tensor, size: int, temperature: float = 1) -> Tensor:
    """Return log softmax(head(states) / temperature) at `tokens`: [tokens]. `size` is the vocabulary's."""

    def logprobs(states: Tensor, tokens: Tensor) -> Tensor:
        return _Logprobs.apply(head(states), tokens[:, None], temperature)

    return _in_chunks(logprobs, states, tokens, size)


class _Logprobs(torch.autograd.Function):
    """A softmax makes copies in fp32. Those of a few rows stay in a CPU's cache, and are not kept."""

    @staticmethod
    def forward(context: Any, logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        context.save_for_backward(logits, tokens)
        context.temperature = temperature
        parts = _few_rows(logits, tokens)
        return torch.cat([_tempered(rows, temperature).log_softmax(1).gather(1, own)[:, 0] for rows, own in parts])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (logits, tokens), temperature = context.saved_tensors, context.temperature
        of_logits = torch.empty_like(logits)
        for rows, own, scale, target in _few_rows(logits, tokens, gradient[:, None] / temperature, of_logits):
            target.copy_(_tempered(rows, temperature).softmax(1).mul_(-scale).scatter_add_(1, own, scale))
        return of_logits, None, None


def _few_rows(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    pieces = row_chunks(logits, logits.device)
    return zip(pieces, *(each.split(len(pieces[0])) for each in others), strict=True)


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return at_least_fp32(logits) if temperature == 1 else at_least_fp32(logits) / temperature


def token_divergences(
    ours: tuple[Head, Tensor], theirs: tuple[Head, Tensor], size: int, temperature: float = 1
) -> Tensor:
    """Return KL(ours || theirs) over the first `size` tokens at each state: [tokens]. Theirs gets no gradient."""
    (head, states), (their_head, their_states) = ours, theirs

    def divergences(logits: Tensor, their_logits: Tensor) -> Tensor:
        logp, their_logp = (_tempered(each, temperature).log_softmax(1) for each in (logits, their_logits))
        return (logp.exp() * (logp - their_logp)).sum(1)

    def chunk_divergences(states: Tensor, their_states: Tensor) -> Tensor:
        with torch.no_grad():
            their_logits = their_head(their_states)
        pairs = _few_rows(head(states)[:, :size], their_logits[:, :size])
        return torch.cat([checkpoint(divergences, *pair, use_reentrant=False) for pair in pairs])

    return _in_chunks(chunk_divergences, states, their_states, size)


def _in_chunks(compute: Callable[[Tensor, Tensor], Tensor], states: Tensor, others: Tensor, size: int) -> Tensor:
    rows = max(1, CHUNK_LOGITS // size)
    starts = list(range(len(states) % rows or rows, len(states), rows))  # so that the last chunk is a full one
    *earlier, last = zip(states.tensor_split(starts), others.tensor_split(starts), strict=True)
    # The backward pass recomputes each chunk's logits, except the last's, which it needs first anyway.
    parts = [checkpoint(compute, *chunk, use_reentrant=False) for chunk in earlier]
    return torch.cat([*parts, compute(*last)])


def draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Sample each row's token by inverse CDF, much faster than `torch.multinomial`. `uniform` is in (0, 1]."""
    cumulative = probabilities.cumsum(-1)
    drawn = torch.searchsorted(cumulative, uniform[:, None].to(cumulative) * cumulative[:, -1:]).squeeze(1)
    return drawn.clamp(max=cumulative.shape[1] - 1)  # NaN sorts past the end; the caller reports it
