"""The built-in sampler: a small decoding loop that runs directly on the policy's weights."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from trimtab.config.core import Generation
from trimtab.data.content import Prompt
from trimtab.distributed import ranks
from trimtab.models.hardware import at_least_fp32
from trimtab.models.policy import Policy, Trajectories
from trimtab.models.reordering import reordered_layers
from trimtab.models.vocabulary import Head, draw
from trimtab.sampling.decoding import check_cache, start_decoding
from trimtab.sampling.refilling import RefillingDecoder, can_refill
from trimtab.sampling.sampler import Dialogue, Samples
from trimtab.sampling.slots import slot_model
from trimtab.sampling.stopping import StopStrings


class Drafts:
    """Responses in the making. Each token is a function of its own random number, however the rows are batched."""

    def __init__(self, policy: Policy, head: Head, settings: Generation, uniform: Tensor) -> None:
        self.policy, self.head, self.settings, self.uniform = policy, head, settings, uniform
        self.stops = StopStrings(policy)
        self.is_end, self.is_stop = (self._vocabulary_mask(ids) for ids in (policy.end_tokens, policy.stop_tokens))
        self.tokens = torch.zeros_like(uniform, dtype=torch.long)
        self.logp, self.values = (torch.zeros_like(uniform, dtype=policy.value_head.weight.dtype) for _ in range(2))
        self.lengths = self.tokens.new_zeros(len(uniform))
        self.ended, self.finished = (torch.zeros_like(self.lengths, dtype=torch.bool) for _ in range(2))

    def extend(self, rows: Tensor, states: Tensor) -> Tensor:
        """Draw and return the next token of these rows, none of which has ended."""
        settings, states, columns = self.settings, at_least_fp32(states), self.lengths[rows]
        probabilities = self._next_token_probabilities(states)
        drawn = draw(probabilities, self.uniform[rows, columns])
        self.tokens[rows, columns] = drawn
        self.logp[rows, columns] = probabilities.gather(1, drawn[:, None]).squeeze(1).log().to(self.logp)
        self.values[rows, columns] = self.policy.values(states)

        stopped = self.is_stop[drawn]
        if self.policy.stop_texts:
            stopped |= self.stops.completed_at(self.tokens[rows], columns)
        stopped &= columns >= settings.stop_after
        self.lengths[rows] = columns + 1
        self.finished[rows] = stopped if settings.stop else self.is_end[drawn]
        self.ended[rows] = self.is_end[drawn] | stopped | (columns == settings.max_new_tokens - 1)
        return drawn

    def columns(self) -> tuple[Tensor, ...]:
        """Return the tokens, the mask, which rows finished, the log-probabilities and the values."""
        mask = torch.arange(self.settings.max_new_tokens, device=self.lengths.device) < self.lengths[:, None]
        return self.tokens * mask, mask, self.finished, self.logp.where(mask, 0), self.values.where(mask, 0)

    def _vocabulary_mask(self, tokens: list[int]) -> Tensor:
        return torch.isin(torch.arange(self.policy.vocabulary), torch.tensor(tokens)).to(self.policy.device)

    def _next_token_probabilities(self, states: Tensor) -> Tensor:
        scores = self.policy.next_token_scores(at_least_fp32(self.head(states)), states)
        temperature = self.settings.temperature
        if temperature == 0:
            return torch.zeros_like(scores).scatter(1, scores.argmax(1, keepdim=True), 1.0)
        return (scores if temperature == 1 else scores / temperature).softmax(-1)


class BuiltinSampler:
    dialogue: Dialogue | None = None

    def load(self, policy: Policy) -> None:
        self.policy = policy

    @torch.no_grad()
    def sample(self, prompts: Sequence[Prompt], settings: Generation, rng: torch.Generator) -> Samples:
        policy, ids = self.policy, [prompt.ids for prompt in prompts]
        uniform = (1 - torch.rand(len(prompts), settings.max_new_tokens, generator=rng)).to(policy.device)
        check_cache(policy, ids, settings.max_new_tokens)
        if settings.refill and can_refill(policy):
            drawn = self._sample_refilling(ids, settings, uniform)
        else:
            drawn = self._sample_batches(ids, settings, uniform)
        tokens, mask, finished, logp, values = drawn
        return Samples.of(policy, Trajectories(list(prompts), tokens, mask), finished, logp, values)

    def _sample_batches(self, prompts: list[list[int]], settings: Generation, uniform: Tensor) -> Sequence[Tensor]:
        """Decode one batch after another, each until its last row ends."""
        policy, head = self.policy, self.policy.head(decoding=True)

        @policy.autocast()
        def decode(own: range) -> tuple[Tensor, ...]:
            drafts = Drafts(policy, head, settings, uniform[own.start : own.stop])
            decoder = start_decoding(policy, prompts[own.start : own.stop], settings.max_new_tokens)
            rows = torch.arange(len(own), device=policy.device)
            while True:
                drawn, ended = drafts.extend(rows, decoder.states), drafts.ended[rows]
                if ended.all():
                    return drafts.columns()
                if ended.any():
                    kept = (~ended).nonzero().squeeze(1)
                    decoder.keep(kept)
                    rows, drawn = rows[kept], drawn[kept]
                decoder.append(drawn)

        with nullcontext() if policy.sharded else reordered_layers(policy.backbone, policy.bf16):
            return ranks.gathered(decode, [1] * len(prompts), settings.rows_at_once)

    def _sample_refilling(self, prompts: list[list[int]], settings: Generation, uniform: Tensor) -> Sequence[Tensor]:
        """Decode each rank's prompts in one batch, which stays full until none is waiting."""
        policy, dialogue = self.policy, self.dialogue or Dialogue()
        head, model = dialogue.weights = dialogue.weights or (policy.head(decoding=True), slot_model(policy))
        if policy.sharded:  # its weights are gathered anew for each turn
            dialogue.weights = None
        # A rank with no row of its own decodes a dummy, and must not act on that.
        has_turns = self.dialogue and ranks.micro_batches([1] * len(prompts), len(prompts))[0].is_real

        @model.running()
        def decode(own: range) -> tuple[Tensor, ...]:
            drafts = Drafts(policy, head, settings, uniform[own.start : own.stop])
            decoder = RefillingDecoder(model, prompts[own.start : own.stop], settings, dict(dialogue.caches))
            dialogue.caches.clear()
            while decoder.rows:
                rows = torch.tensor(decoder.rows, device=policy.device)
                drawn, ended = drafts.extend(rows, decoder.states), drafts.ended[rows].tolist()
                for slot, row in enumerate(decoder.rows):
                    if has_turns and ended[slot]:
                        ids = drafts.tokens[row, : drafts.lengths[row]].tolist()
                        dialogue.on_end(own[row], ids)
                        if len(dialogue.caches) < settings.rows_at_once:  # which bounds their memory
                            dialogue.caches[tuple(prompts[own[row]] + ids[:-1])] = decoder.cache_of(slot).clone()
                decoder.advance(drawn, ended)
            return drafts.columns()

        return ranks.gathered(decode, [1] * len(prompts), len(prompts))
