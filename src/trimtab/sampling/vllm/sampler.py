"""The vLLM sampler. vLLM only draws tokens: a response ends, and is decoded, by the built-in sampler's rules."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trimtab.config.core import Generation
from trimtab.data.content import Prompt
from trimtab.distributed import ranks
from trimtab.errors import InputError
from trimtab.models.policy import Policy, Trajectories
from trimtab.sampling.sampler import Samples, check_engine
from trimtab.sampling.stopping import StopStrings
from trimtab.sampling.vllm.engine import Response, engine_for
from trimtab.sampling.vllm.weights import checkpoint_weights

VERIFIED_ROWS = 8
MAX_GAP = 0.25  # nats a token; rounding in bf16 gives a few hundredths


class VllmSampler:
    def load(self, policy: Policy) -> None:
        check_engine("vllm", type(policy))
        self.policy, self.stops = policy, StopStrings(policy)

    @torch.no_grad()
    def sample(self, prompts: Sequence[Prompt], settings: Generation, rng: torch.Generator) -> Samples:
        policy, self.settings = self.policy, settings
        engine = engine_for(policy, settings)
        if (needed := max(len(prompt.ids) for prompt in prompts) + settings.max_new_tokens) > engine.longest:
            raise InputError(
                f"A prompt and its response may have {needed} tokens, but vLLM has room for {engine.longest}. "
                "Raise generation.batch_size, which sizes its cache, or lower data.max_length."
            )
        # Each row has its own seed, so that its response does not depend on how the rows are batched.
        seeds = torch.randint(2**62, (len(prompts),), generator=rng).tolist()

        def generate(rows: range) -> tuple[Tensor, ...]:
            ids, own_seeds = [prompts[row].ids for row in rows], [seeds[row] for row in rows]
            return self._columns(engine.generate(ids, own_seeds, settings, self._has_ended))

        with engine.awake(checkpoint_weights(policy.lm)):
            tokens, mask, finished, logp = ranks.gathered(generate, [1] * len(prompts), budget=len(prompts))
        samples = Samples.of(policy, Trajectories(list(prompts), tokens, mask), finished, logp, torch.zeros_like(logp))
        if not engine.verified and settings.temperature:
            self._verify(samples.take(range(min(VERIFIED_ROWS, len(prompts)))))
            engine.verified = True
        return samples

    def _is_stopped(self, ids: list[int]) -> bool:
        return len(ids) > self.settings.stop_after and self.stops.stop_at_last(ids)

    def _has_ended(self, ids: list[int]) -> bool:
        return ids[-1] in self.policy.end_tokens or self._is_stopped(ids)

    def _columns(self, responses: list[Response]) -> tuple[Tensor, ...]:
        """Return the tokens, the mask, which rows finished, and the log-probabilities."""
        longest, is_finished = self.settings.max_new_tokens, self._is_stopped if self.settings.stop else self._has_ended
        columns = (
            [each.ids + [0] * (longest - len(each.ids)) for each in responses],
            [[place < len(each.ids) for place in range(longest)] for each in responses],
            [is_finished(each.ids) for each in responses],
            [each.logp + [0.0] * (longest - len(each.ids)) for each in responses],
        )
        return tuple(torch.tensor(column, device=self.policy.device) for column in columns)

    def _verify(self, samples: Samples) -> None:
        """vLLM has its own code for each architecture, and only warns about a weight that it could not place."""
        gap = float((self.policy.read(samples).logp - samples.logp).abs().sum() / samples.mask.sum())
        if not gap <= MAX_GAP:
            raise InputError(
                f"vLLM and transformers disagree on this {type(self.policy.lm).__name__} by {gap:.2g} nats a token, "
                "which is more than rounding explains. Set generation.engine: builtin."
            )
