"""Estimate a lead with the length of responses held equal.

Each pair's difference in score is regressed on its difference in length, and the part that length predicts is taken
away, as in length-controlled AlpacaEval (Dubois et al. 2024). A scorer may count tokens, words or characters, and
may tire of them, so several curves are tried and the one that fits best is used.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

CAPS = (0.25, 0.5, 0.75)  # the quantiles of length at which a curve may level off


def lengths_of(texts: Sequence[str], tokens: Tensor) -> Tensor:
    """Return each response's length in tokens, words and characters: [rows, 3]."""
    counts = torch.tensor([[len(text.split()), len(text)] for text in texts])
    return torch.column_stack([tokens.cpu(), counts]).double()


def at_equal_length(gains: Tensor, ours: Tensor, theirs: Tensor, differs: Tensor) -> Tensor:
    """Return one value a row, whose mean is the lead at equal length and whose spread gives that mean's error.

    `gains` are the differences in score, and `ours` and `theirs` come from `lengths_of`. Only the pairs whose text
    `differs` say anything about the slope.
    """
    if differs.sum() < 3:
        return gains
    ours, theirs = _curves(torch.cat([ours, theirs])).chunk(2)
    growth = ours - theirs  # [rows, curves]
    x, y = _centred(growth, differs), _centred(gains[:, None], differs)
    spread = x.square().sum(0)
    weights = (x / spread).where(spread > 1e-9, 0)  # a length that never varies has no slope to find
    slopes = (weights * y).sum(0)
    best = (slopes.square() * spread).argmax()
    residuals = y[:, 0] - slopes[best] * x[:, best]
    # The slope is an estimate too, and its error counts for more the further apart the two models' lengths are.
    return gains - slopes[best] * growth[:, best] - growth[:, best].sum() * weights[:, best] * residuals


def _curves(lengths: Tensor) -> Tensor:
    caps = lengths.quantile(lengths.new_tensor(CAPS), dim=0)
    return torch.cat([lengths, lengths.log1p(), *(lengths.minimum(cap) for cap in caps)], 1)


def _centred(values: Tensor, rows: Tensor) -> Tensor:
    return (values - values[rows].mean(0)) * rows[:, None]
