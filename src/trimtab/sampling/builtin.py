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
from trimtab.sampling.stopping import StopStrings

TOKENS_BETWEEN_END_CHECKS = 32  # with fixed shapes; each check synchronises the CPU with the GPU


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
        """Draw and return the next token of these rows. For a row that has ended, the token does not count."""
        settings, states, active = self.settings, at_least_fp32(states), ~self.ended[rows]
        columns = self.lengths[rows]
        probabilities = self._next_token_probabilities(states)
        drawn = draw(probabilities, self.uniform[rows, columns])
        self.tokens[rows, columns] = drawn
        self.logp[rows, columns] = probabilities.gather(1, drawn[:, None]).squeeze(1).log().to(self.logp)
        self.values[rows, columns] = self.policy.values(states)

        stopped = self.is_stop[drawn]
        if self.policy.stop_texts:
            stopped |= self.stops.completed_at(self.tokens[rows], columns)
        stopped &= columns >= settings.stop_after
        self.lengths[rows] += active
        self.finished[rows] |= active & (stopped if settings.stop else self.is_end[drawn])
        self.ended[rows] |= self.is_end[drawn] | stopped | (columns == settings.max_new_tokens - 1)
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
        head = policy.head(decoding=True)
        check_cache(policy, ids, settings.max_new_tokens)
        refills = settings.refill and not settings.static and can_refill(policy)

        if refills and not ranks.micro_batches([1] * len(prompts), len(prompts))[0].is_real:
            self.dialogue = None  # this rank has no row of its own, and must not act on a dummy

        def decode(rows: range) -> tuple[Tensor, ...]:
            drafts = Drafts(policy, head, settings, uniform[rows.start : rows.stop])
            with policy.autocast():
                if refills:
                    self._decode_refilling(drafts, ids[rows.start : rows.stop], settings, rows.start)
                else:
                    self._decode(drafts, ids[rows.start : rows.stop], settings)
            return drafts.columns()

        together = len(prompts) if refills else settings.rows_at_once
        with nullcontext() if policy.sharded else reordered_layers(policy.backbone, policy.bf16):
            tokens, mask, finished, logp, values = ranks.gathered(decode, [1] * len(prompts), together)
        return Samples.of(policy, Trajectories(list(prompts), tokens, mask), finished, logp, values)

    def _decode(self, drafts: Drafts, prompts: list[list[int]], settings: Generation) -> None:
        """Decode one batch until its last row ends."""
        static, longest = settings.static and not self.policy.sharded, settings.max_new_tokens
        decoder = start_decoding(self.policy, prompts, longest, static)
        rows = torch.arange(len(prompts), device=self.policy.device)
        for step in range(1, longest + 1):
            drawn = drafts.extend(rows, decoder.states)
            ended, may_wait = drafts.ended[rows], not static or step % TOKENS_BETWEEN_END_CHECKS == 0
            if step == longest or (may_wait and ended.all()):
                return
            if not static and ended.any():  # dropping rows saves work, but changes shapes
                kept = (~ended).nonzero().squeeze(1)
                decoder.keep(kept)
                rows, drawn = rows[kept], drawn[kept]
            decoder.append(drawn)

    def _decode_refilling(self, drafts: Drafts, prompts: list[list[int]], settings: Generation, first: int) -> None:
        """Decode any number of prompts in one batch, which stays full until none is waiting."""
        backbone, dialogue = self.policy.backbone, self.dialogue
        caches = dialogue.caches if dialogue else {}
        decoder = RefillingDecoder(backbone, prompts, settings.max_new_tokens, settings.rows_at_once, dict(caches))
        caches.clear()
        while decoder.rows:
            rows = torch.tensor(decoder.rows, device=self.policy.device)
            drawn = drafts.extend(rows, decoder.states)
            ended = drafts.ended[rows].tolist()
            for slot, row in enumerate(decoder.rows):
                if dialogue and ended[slot]:
                    ids = drafts.tokens[row, : drafts.lengths[row]].tolist()
                    dialogue.on_end(first + row, ids)
                    if len(caches) < settings.rows_at_once:  # which bounds their memory
                        caches[tuple(prompts[row] + ids[:-1])] = decoder.cache_of(slot)
            decoder.advance(drawn, ended)
