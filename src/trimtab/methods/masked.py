"""Statistics over real tokens. Masks are true where a token counts."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0).sum() / mask.sum()


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    centred = values - masked_mean(values, mask)
    return centred * torch.rsqrt(masked_mean(centred**2, mask) + 1e-8) * mask


def next_values(values: Tensor) -> Tensor:
    """Shift [rows, length] left by one token, filling the last column with zero."""
    return torch.nn.functional.pad(values[:, 1:], (0, 1))
