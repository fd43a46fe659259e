"""Decoding in which a row that has ended hands its place in the batch to a waiting prompt (continuous batching)."""

from itertools import islice

from torch import Tensor

from trimtab.config.core import Generation
from trimtab.models.policy import Policy
from trimtab.sampling.graphs import StaticSteps
from trimtab.sampling.prefilling import Caches, Prefilled, prefilled
from trimtab.sampling.slots import SlotModel


def can_refill(policy: Policy) -> bool:
    """Rows of different lengths need a 4-D mask, and rotary embeddings that do not depend on the longest."""
    rope = getattr(policy.backbone.config, "rope_parameters", None) or {}
    return bool(policy.fast_paths.cache) and policy.packs and rope.get("rope_type") != "dynamic"


class RefillingDecoder:
    """Decodes many prompts in a fixed number of slots."""

    def __init__(self, model: SlotModel, prompts: list[list[int]], settings: Generation, known: Caches) -> None:
        self.model, self.waiting = model, enumerate(prefilled(model, prompts, known))
        first = list(islice(self.waiting, settings.rows_at_once))
        self.cache = model.new_cache(len(first), max(map(len, prompts)) + settings.max_new_tokens)
        self.states = first[0][1].state.new_zeros(len(first), len(first[0][1].state))  # at each slot's last token
        self.rows, self.lengths = [0] * len(first), [0] * len(first)  # each slot's prompt, and its tokens so far
        for slot, waiting in enumerate(first):
            self._fill(slot, *waiting)
        is_static = model.policy.is_static(settings) and not model.policy.sharded
        self.static = StaticSteps(model, self.cache) if is_static else None

    def cache_of(self, slot: int) -> Tensor:
        return self.cache[:, slot, :, : self.lengths[slot]]

    def advance(self, tokens: Tensor, ended: list[bool]) -> None:
        """Append a token to each slot. Then give the slots that ended to waiting prompts, or else close them."""
        if not all(ended):
            self._append(tokens)
        for slot in reversed([slot for slot, has_ended in enumerate(ended) if has_ended]):
            if waiting := next(self.waiting, None):
                self._fill(slot, *waiting)
            else:
                self._close(slot)

    def _append(self, tokens: Tensor) -> None:
        if self.static and self.model.policy.fast_paths.graph:
            self.states = self.static.append(self.lengths, tokens)
        else:
            in_use = self.cache[:, : len(tokens), :, : max(self.lengths) + 1]
            self.states = self.model.extend(in_use, tokens.new_tensor(self.lengths), tokens[:, None])[:, 0]
        self.lengths = [length + 1 for length in self.lengths]

    def _fill(self, slot: int, row: int, prefilled: Prefilled) -> None:
        length = prefilled.cache.shape[2]
        self.cache[:, slot, :, :length] = prefilled.cache
        self.states[slot], self.rows[slot], self.lengths[slot] = prefilled.state, row, length

    def _close(self, slot: int) -> None:
        """Move the last slot into this one, so that those in use stay together and no other is copied."""
        last = len(self.rows) - 1
        if slot < last:
            self._fill(slot, self.rows[last], Prefilled(self.cache_of(last), self.states[last]))
        self.states, self.rows, self.lengths = self.states[:last], self.rows[:last], self.lengths[:last]
