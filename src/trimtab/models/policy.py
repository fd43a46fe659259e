"""A causal language model as a policy: it samples responses, and reads back their log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trimtab.errors import InputError, TrimtabError
from trimtab.models import ranks
from trimtab.models.batching import READING_BUDGET, Batch, pad, spread
from trimtab.models.decoding import start_decoding
from trimtab.models.hardware import autocast, widened
from trimtab.models.network import Network
from trimtab.models.packing import Branch, final_states
from trimtab.models.settings import Generation, Precision
from trimtab.models.steering import Steering
from trimtab.models.text import Codec, Prompt
from trimtab.models.vocabulary import Head, draw, output_head, token_logprobs

TOKENS_BETWEEN_LOOKS = 32  # at whether all rows have ended, where none is dropped


@dataclass(frozen=True)
class Responses(Batch):
    prompts: list[Prompt]
    tokens: Tensor  # [rows, longest]
    mask: Tensor  # [rows, longest], true where the token counts

    def ids(self) -> list[list[int]]:
        return [row[:n] for row, n in zip(self.tokens.tolist(), self.mask.sum(1).tolist(), strict=True)]

    def lengths(self) -> list[int]:
        return [len(p.ids) + n for p, n in zip(self.prompts, self.mask.sum(1).tolist(), strict=True)]


@dataclass(frozen=True)
class Samples(Responses):
    texts: list[str]
    finished: Tensor  # [rows]: it ended on a stop token or, if there are none, on an end token
    logp: Tensor  # [rows, longest], under the distribution that drew them
    values: Tensor  # [rows, longest]


class Reading(NamedTuple):
    logp: Tensor  # [rows, longest], zero at the padding
    values: Tensor


class Policy(Network):
    def __init__(
        self, lm: PreTrainedModel, codec: Codec, generation: Generation, precision: Precision = "auto"
    ) -> None:
        super().__init__(codec, precision)
        self.lm = lm.eval()  # dropout would move the ratio from 1 before any update
        self.generation = generation
        self.vocabulary, self.width = lm.get_output_embeddings().weight.shape
        self.value_head = nn.Linear(self.width, 1, device=lm.device, dtype=lm.dtype)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)
        self.steering: Steering | None = None

        ends = lm.generation_config.eos_token_id
        ends = [codec.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        self.end_tokens = [token for token in dict.fromkeys(ends) if token is not None]
        self.stop_tokens = [token for ending in generation.stop for token in codec.tokens_ending_in(ending)]
        self._check_head()

    @property
    def transformer(self) -> PreTrainedModel:
        return self.lm

    def reference(self) -> Self:
        """The base model, to measure the KL from. With LoRA it shares this policy's weights."""
        reference = self.frozen_copy()
        reference.steering = None
        return reference.freeze()

    def states(self, responses: Responses) -> Tensor:
        """The final hidden state before each response token: [tokens, width]."""
        pairs = zip(responses.prompts, responses.ids(), strict=True)
        branches = [Branch(prompt.ids, ids[:-1], len(ids)) for prompt, ids in pairs]
        with self.autocast():
            return widened(final_states(self.backbone, branches))

    def logprobs(self, states: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        return token_logprobs(output_head(self.lm, self.bf16), states, tokens, self.vocabulary, temperature)

    def forward(self, responses: Responses) -> Reading:
        states, mask = self.states(responses), responses.mask
        logp = self.logprobs(states, responses.tokens[mask], self.generation.temperature)
        return Reading(spread(logp, mask), spread(self._values(states), mask))

    @torch.no_grad()
    def read(self, responses: Responses, budget: int = READING_BUDGET) -> Reading:
        """`forward` without gradients, for any number of responses."""
        return Reading(*ranks.gathered(lambda rows: self(responses.take(rows)), responses.lengths(), budget))

    @torch.no_grad()
    def sample(self, prompts: Sequence[Prompt], rng: torch.Generator) -> Samples:
        """One response a prompt, from the plain softmax. The model's own generation config has no say."""
        longest, size = self.generation.max_new_tokens, self.generation.batch_size
        room = self.codec.room_for_prompt(longest)
        prompts = [Prompt(prompt.content, self.codec.keep_end(prompt.ids, room)) for prompt in prompts]
        # Drawn ahead, so that a row's sample does not depend on the rows beside it.
        uniform = (1 - torch.rand(len(prompts), longest, generator=rng)).to(self.device)
        head = output_head(self.lm, self.bf16)

        def decode(rows: range) -> tuple[Tensor, ...]:
            with self.autocast():
                return self._decode(head, prompts[rows.start : rows.stop], uniform[rows.start : rows.stop])

        tokens, mask, finished, logp, values = ranks.gathered(decode, [1] * len(prompts), size)
        if logp.isnan().any():
            raise TrimtabError("The model's probabilities are not finite. Lower learning_rate.")
        samples = Samples(prompts, tokens, mask, [], finished, logp, values)
        texts = [self.codec.decode(p.content, ids) for p, ids in zip(prompts, samples.ids(), strict=True)]
        return replace(samples, texts=texts)

    def sample_for_ratios(
        self, prompts: Sequence[Prompt], rng: torch.Generator, budget: int = READING_BUDGET
    ) -> Samples:
        """Samples whose log-probabilities can be compared with those from `forward`."""
        samples = self.sample(prompts, rng)
        if not self.bf16 or self.steering:
            return samples
        # In bf16, decoding and a whole pass round differently, by enough to show in a ratio or a KL.
        logp, values = self.read(samples, budget)
        return replace(samples, logp=logp, values=values)

    def _decode(self, head: Head, prompts: Sequence[Prompt], uniform: Tensor) -> tuple[Tensor, ...]:
        count, longest = uniform.shape
        decoder = start_decoding(self.backbone, [prompt.ids for prompt in prompts], longest, self._static)
        tokens, mask = (torch.zeros_like(uniform, dtype=dtype) for dtype in (torch.long, torch.bool))
        logp, values = (torch.zeros_like(uniform, dtype=self.value_head.weight.dtype) for _ in range(2))
        is_end, is_stop = (self._marks(ids) for ids in (self.end_tokens, self.stop_tokens))
        rows = torch.arange(count, device=self.device)
        finished, going = torch.zeros_like(rows, dtype=torch.bool), torch.ones_like(rows, dtype=torch.bool)

        for step in range(longest):
            states = widened(decoder.states)
            probabilities = self._next_token_probabilities(head(states), states)
            drawn = draw(probabilities, uniform[rows, step])
            tokens[rows, step], mask[rows, step] = drawn, going
            logp[rows, step] = probabilities.gather(1, drawn[:, None]).squeeze(1).log()
            values[rows, step] = self._values(states)

            ended, stopped = is_end[drawn], is_stop[drawn] & (step >= self.generation.stop_after)
            finished[rows] |= going & (stopped if self.stop_tokens else ended)
            going = going & ~(ended | stopped)
            if step == longest - 1 or self._all_ended(going, step):
                break
            if not self._keeps_rows and not going.all():
                kept = going.nonzero().squeeze(1)
                decoder.keep(kept)
                rows, drawn, going = rows[kept], drawn[kept], going[kept]
            decoder.append(drawn)
        return tokens * mask, mask, finished, logp.where(mask, 0), values.where(mask, 0)

    @property
    def _static(self) -> bool:
        return self.generation.static and not self.sharded

    @property
    def _keeps_rows(self) -> bool:
        """Dropping ended rows saves work, but changes shapes and makes the host wait for the device."""
        return self.generation.static or self.sharded

    def _all_ended(self, going: Tensor, step: int) -> bool:
        if self._keeps_rows and (step + 1) % TOKENS_BETWEEN_LOOKS:
            return False
        ended = not going.any()
        return all(ranks.from_each(ended)) if self.sharded else ended

    def _marks(self, tokens: list[int]) -> Tensor:
        return torch.isin(torch.arange(self.vocabulary), torch.tensor(tokens)).to(self.device)

    def _next_token_probabilities(self, logits: Tensor, states: Tensor) -> Tensor:
        scores = self.steering(logits, states) if self.steering else logits
        temperature = self.generation.temperature
        if temperature == 0:
            return torch.zeros_like(scores).scatter(1, scores.argmax(1, keepdim=True), 1.0)
        return (scores if temperature == 1 else scores / temperature).softmax(-1)

    def _values(self, states: Tensor) -> Tensor:
        with autocast(self.device, bf16=False):
            return self.value_head(states).squeeze(-1)

    @torch.no_grad()
    def _check_head(self) -> None:
        """The fast path applies the output head itself, which must give what the model would."""
        ids, _ = pad([[1, 2]], self.device)
        own = self.lm(input_ids=ids, use_cache=False).logits[0].log_softmax(-1)
        states = final_states(self.backbone, [Branch([], [1, 2], 2)])
        if not torch.allclose(output_head(self.lm, bf16=False)(states).log_softmax(-1), own, atol=1e-2):
            raise InputError(
                f"{type(self.lm).__name__} has weights that are not finite, or an output head that is "
                "more than a linear layer with a scale or a cap. Choose another model."
            )
