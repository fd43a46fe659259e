"""Decoding in which a row that has ended hands its place in the batch to a waiting prompt (continuous batching)."""

from itertools import islice

from torch import Tensor
from transformers import PreTrainedModel

from trimtab.models.policy import Policy
from trimtab.sampling.decoding import has_dynamic_rope
from trimtab.sampling.prefilling import Caches, Prefilled, extended, prefilled


def can_refill(policy: Policy) -> bool:
    """Rows of different lengths need a 4-D mask, and rotary embeddings that do not depend on the longest."""
    return bool(policy.fast_paths.cache) and policy.packs and not has_dynamic_rope(policy.backbone)


class RefillingDecoder:
    """Decodes many prompts in a fixed number of slots. Each slot's cache starts at column 0, and has its own length."""

    def __init__(
        self, backbone: PreTrainedModel, prompts: list[list[int]], new_tokens: int, slots: int, known: Caches
    ) -> None:
        self.backbone, self.waiting = backbone, enumerate(prefilled(backbone, prompts, known))
        first = list(islice(self.waiting, slots))
        example, capacity = first[0][1], max(map(len, prompts)) + new_tokens
        self.buffers = [each.new_zeros(len(first), len(each), capacity, each.shape[2]) for each in example.cache]
        self.states = example.state.new_zeros(len(first), len(example.state))  # at each slot's last token
        self.rows, self.lengths = [0] * len(first), [0] * len(first)  # each slot's prompt, and its tokens so far
        for slot, waiting in enumerate(first):
            self._fill(slot, *waiting)

    def cache_of(self, slot: int) -> list[Tensor]:
        return [buffer[slot, :, : self.lengths[slot]].clone() for buffer in self.buffers]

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
        self.states = extended(self.backbone, self.buffers, self.lengths, tokens[:, None])[:, -1]
        self.lengths = [length + 1 for length in self.lengths]

    def _fill(self, slot: int, row: int, prefilled: Prefilled) -> None:
        length = prefilled.cache[0].shape[1]
        for buffer, cached in zip(self.buffers, prefilled.cache, strict=True):
            buffer[slot, :, :length] = cached
        self.states[slot], self.rows[slot], self.lengths[slot] = prefilled.state, row, length

    def _close(self, slot: int) -> None:
        """Move the last slot into this one, so that those in use stay together and no other is copied."""
        last = len(self.rows) - 1
        if slot < last:
            cache = [buffer[last, :, : self.lengths[last]] for buffer in self.buffers]
            self._fill(slot, self.rows[last], Prefilled(cache, self.states[last]))
        self.states, self.rows, self.lengths = self.states[:last], self.rows[:last], self.lengths[:last]
