"""The built-in sampler: a small decoding loop that runs directly on the policy's weights."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trimtab.config.core import Generation
from trimtab.data.content import Prompt
from trimtab.distributed import ranks
from trimtab.errors import TrimtabError
from trimtab.models.hardware import at_least_fp32
from trimtab.models.policy import Policy
from trimtab.models.vocabulary import Head, draw
from trimtab.sampling.decoding import check_cache, start_decoding
from trimtab.sampling.sampler import Samples
from trimtab.sampling.stopping import StopStrings

TOKENS_BETWEEN_END_CHECKS = 32  # with fixed shapes; each check synchronises the CPU with the GPU


class BuiltinSampler:
    def load(self, policy: Policy) -> None:
        self.policy, self.stops = policy, StopStrings(policy)

    @torch.no_grad()
    def sample(self, prompts: Sequence[Prompt], settings: Generation, rng: torch.Generator) -> Samples:
        policy, self.settings = self.policy, settings
        # Draw all random numbers first, so that a response does not depend on how the rows are batched.
        uniform = (1 - torch.rand(len(prompts), settings.max_new_tokens, generator=rng)).to(policy.device)
        head = policy.head()
        check_cache(policy, [prompt.ids for prompt in prompts], settings.max_new_tokens)

        def decode(rows: range) -> tuple[Tensor, ...]:
            with policy.autocast():
                return self._decode(head, prompts[rows.start : rows.stop], uniform[rows.start : rows.stop])

        tokens, mask, finished, logp, values = ranks.gathered(decode, [1] * len(prompts), settings.batch_size)
        if logp.isnan().any():
            raise TrimtabError("The model's probabilities are not finite. Lower learning_rate.")
        samples = Samples(list(prompts), tokens, mask, [], finished, logp, values)
        return replace(samples, texts=list(map(self.stops.text, prompts, samples.ids(), finished.tolist())))

    def _decode(self, head: Head, prompts: Sequence[Prompt], uniform: Tensor) -> tuple[Tensor, ...]:
        count, longest = uniform.shape
        decoder = start_decoding(self.policy, [prompt.ids for prompt in prompts], longest, self._static)
        tokens, mask = (torch.zeros_like(uniform, dtype=dtype) for dtype in (torch.long, torch.bool))
        logp, values = (torch.zeros_like(uniform, dtype=self.policy.value_head.weight.dtype) for _ in range(2))
        is_end, is_stop = (self._vocabulary_mask(ids) for ids in (self.policy.end_tokens, self.policy.stop_tokens))
        rows = torch.arange(count, device=self.policy.device)
        finished, active = torch.zeros_like(rows, dtype=torch.bool), torch.ones_like(rows, dtype=torch.bool)

        for step in range(longest):
            states = at_least_fp32(decoder.states)
            probabilities = self._next_token_probabilities(head(states), states)
            drawn = draw(probabilities, uniform[rows, step])
            tokens[rows, step], mask[rows, step] = drawn, active
            logp[rows, step] = probabilities.gather(1, drawn[:, None]).squeeze(1).log()
            values[rows, step] = self.policy.values(states)

            ended, stopped = is_end[drawn], is_stop[drawn] & (step >= self.settings.stop_after)
            if self.policy.stop_texts and step >= self.settings.stop_after:
                stopped |= self.stops.completed_by_last(tokens[rows, : step + 1])
            finished[rows] |= active & (stopped if self.settings.stop else ended)
            active = active & ~(ended | stopped)
            if step == longest - 1 or self._all_ended(active, step):
                break
            if not self._static and not active.all():  # dropping rows changes shapes, and forces a sync
                kept = active.nonzero().squeeze(1)
                decoder.keep(kept)
                rows, drawn, active = rows[kept], drawn[kept], active[kept]
            decoder.append(drawn)
        return tokens * mask, mask, finished, logp.where(mask, 0), values.where(mask, 0)

    @property
    def _static(self) -> bool:
        return self.settings.static and not self.policy.sharded

    def _all_ended(self, active: Tensor, step: int) -> bool:
        if self._static and (step + 1) % TOKENS_BETWEEN_END_CHECKS:
            return False
        return not active.any()

    def _vocabulary_mask(self, tokens: list[int]) -> Tensor:
        return torch.isin(torch.arange(self.policy.vocabulary), torch.tensor(tokens)).to(self.policy.device)

    def _next_token_probabilities(self, logits: Tensor, states: Tensor) -> Tensor:
        scores = self.policy.next_token_scores(logits, states)
        temperature = self.settings.temperature
        if temperature == 0:
            return torch.zeros_like(scores).scatter(1, scores.argmax(1, keepdim=True), 1.0)
        return (scores if temperature == 1 else scores / temperature).softmax(-1)
