"""ILQL's heads, which steer a language model's samples toward a high return."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from trimtab.models.hardware import at_least_fp32
from trimtab.models.policy import Policy


class TwoLayerHead(nn.Module):
    def __init__(self, width: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(width, hidden), nn.Linear(hidden, outputs)
        # The output starts at zero, so an untrained head leaves sampling unchanged.
        nn.init.zeros_(self.outer.weight)
        nn.init.zeros_(self.outer.bias)

    def forward(self, states: Tensor) -> Tensor:
        return at_least_fp32(self.outer(self._features(states)))

    def at(self, states: Tensor, tokens: Tensor) -> Tensor:
        """Return each row's output at its entry of `tokens`, without computing the rest of the vocabulary."""
        weights = self.outer.weight.index_select(0, tokens)
        return (self._features(states) * weights).sum(-1) + self.outer.bias.index_select(0, tokens)

    def _features(self, states: Tensor) -> Tensor:
        # A few of GPT-2's hidden features are in the hundreds. Without the layer norm, training is unstable.
        return self.inner(nn.functional.layer_norm(states, states.shape[-1:])).relu()


class Steering(nn.Module):
    def __init__(self, width: int, vocabulary: int, *, hidden: int, beta: float, top_k: int) -> None:
        super().__init__()
        self.hidden, self.beta, self.top_k = hidden, beta, top_k
        self.v = TwoLayerHead(width, hidden, 1)
        self.q1, self.q2 = (TwoLayerHead(width, hidden, vocabulary) for _ in range(2))
        self.target1, self.target2 = (deepcopy(q).requires_grad_(False) for q in (self.q1, self.q2))

    def forward(self, logits: Tensor, states: Tensor) -> Tensor:
        """Return log pi + beta * (Q - V) for the top k tokens, and -inf for the rest."""
        scores = logits.log_softmax(-1)
        if self.beta:
            q = torch.minimum(self.target1(states), self.target2(states))
            scores = scores + self.beta * (q - self.v(states))
        top = scores.topk(min(self.top_k, scores.shape[-1]))
        return torch.full_like(scores, -torch.inf).scatter(-1, top.indices, top.values)

    @torch.no_grad()
    def update_targets(self, alpha: float) -> None:
        for target, q in ((self.target1, self.q1), (self.target2, self.q2)):
            for old, new in zip(target.parameters(), q.parameters(), strict=True):
                old.lerp_(new, alpha)


class SteeredPolicy(Policy):
    """A policy whose samples are steered by ILQL's heads. Its reference has none."""

    steering: Steering | None

    @property
    def samples_own_softmax(self) -> bool:  # type: ignore[override]
        return self.steering is None

    def reference(self) -> Self:
        reference = self.frozen_copy()
        reference.steering = None
        return reference.freeze()

    def next_token_scores(self, logits: Tensor, states: Tensor) -> Tensor:
        return self.steering(logits, states) if self.steering else logits

    @contextmanager
    def steered(self, beta: float) -> Iterator[None]:
        assert self.steering
        saved, self.steering.beta = self.steering.beta, beta
        try:
            yield
        finally:
            self.steering.beta = saved

    def extra_settings(self) -> dict[str, Any]:
        return {"steering": {name: getattr(self.steering, name) for name in ("hidden", "beta", "top_k")}}

    def add_heads(self, saved: dict[str, Any]) -> None:
        self.steering = Steering(self.width, self.vocabulary, **saved["steering"]).to(self.value_head.weight)
