"""Measure how well a model predicts good responses. The unit is bits per byte, which any two tokenizers share."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab.data.codec import Codec
from trimtab.data.content import as_message
from trimtab.data.examples import Example
from trimtab.data.turns import Demonstration, Turn, encode_turn
from trimtab.methods.sft import row_losses
from trimtab.models.policy import Policy


class TextLoss(NamedTuple):
    rows: Tensor  # each example's bits over the mean count of bytes, so that their mean is in bits per byte
    guessing: float  # the same mean, for a model that finds all its tokens equally likely


def text_loss(policy: Policy, examples: Sequence[Example], max_length: int) -> TextLoss:
    window = min(policy.codec.context, max_length)
    turns = [encode_turn(policy.codec, each.prompt, each.response) for each in examples]
    pieces = [(row, piece) for row, turn in enumerate(turns) for piece in _pieces(policy.codec, turn, window)]
    owners, rows = zip(*pieces, strict=True)
    tokens = sum(len(turn.response) for turn in turns)
    size = sum(_bytes(policy.codec, each, turn) for each, turn in zip(examples, turns, strict=True))
    nats = row_losses(policy, rows).double() * tokens / len(rows)
    bits = torch.zeros(len(examples), dtype=torch.float64).index_add(0, torch.tensor(owners), nats) / math.log(2)
    return TextLoss(bits * len(examples) / size, tokens * math.log2(policy.vocabulary) / size)


def _pieces(codec: Codec, turn: Turn, window: int) -> Iterator[Demonstration]:
    """Cut a long response into pieces, so that a model with a short context still pays for every byte."""
    prompt, response = turn
    step = window - 1 if len(prompt) + len(response) <= window else window // 2
    for start in range(0, len(response), step):
        piece = response[start : start + step]
        before = codec.keep_end(prompt + response[:start], window - len(piece))
        yield Demonstration(before + piece, [False] * len(before) + [True] * len(piece))


def _bytes(codec: Codec, example: Example, turn: Turn) -> int:
    """A model is not credited for what its template leaves out, such as reasoning, or for what it adds."""
    parts = (str(part).strip() for name, part in as_message(example.response).items() if name != "role")
    return max(1, min(len(text.encode()) for text in ("".join(parts), codec.decode("", turn.response).strip())))
