"""LongRoPE, as in Phi-3: a sequence that grows past a boundary switches to other frequencies at all its positions.

transformers makes that choice once for a whole batch, so a long row would change its neighbours' results. Here each
row chooses for itself. A token's state is always the one that it had when it ended the sequence, as in `generate`.
"""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel


def boundary(model: PreTrainedModel) -> int | None:
    """Return the longest sequence that uses the short frequencies, or None if the model never switches."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def choose_by_row(backbone: PreTrainedModel) -> None:
    for module in backbone.modules():
        if getattr(module, "rope_type", None) == "longrope":
            module.register_forward_hook(_keep_short_rows_short, with_kwargs=True)


def _keep_short_rows_short(
    rotary: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], output: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    states, positions = (*arguments, *keywords.values())
    limit = boundary(rotary)
    assert limit
    is_long = (positions.amax(1) >= limit)[:, None, None]
    short = rotary.forward(states, positions.clamp(max=limit - 1))
    return tuple(wave.where(is_long, short_wave) for wave, short_wave in zip(output, short, strict=True))
