"""A tuned model, as Python users and MLflow see it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from trimtab.data.content import Content
from trimtab.errors import InputError
from trimtab.models.policy import Policy
from trimtab.models.policy_files import load_policy, save_policy
from trimtab.sampling.best_of_n import best_of_n
from trimtab.sampling.sampler import sample
from trimtab.scorers.base import TextFunction, from_function
from trimtab.scorers.scoring import score
from trimtab.training.randomness import generator


class TunedModel:
    def __init__(self, policy: Policy, metrics: dict[str, float] | None = None) -> None:
        self._policy, self.metrics = policy, metrics or {}

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(load_policy(folder))

    @property
    def model(self) -> Any:
        """The transformers model, without any steering heads."""
        return self._policy.lm

    @property
    def tokenizer(self) -> Any:
        return self._policy.codec.tokenizer

    def generate(
        self,
        prompts: str | Sequence[Content],
        *,
        samples: int = 1,
        seed: int = 0,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        beta: float | None = None,
        best_of: int = 1,
        reward: TextFunction | None = None,
    ) -> list[str]:
        """`samples` responses to each prompt in turn. What is not given is as it was in tuning."""
        if min(samples, best_of) < 1 or (best_of > 1 and not reward):
            raise InputError("samples and best_of must be at least 1, and best_of needs a reward.")
        policy, rng = self._policy, generator("generate", seed)
        contents = [prompts] if isinstance(prompts, str) else prompts
        encoded = [prompt for prompt in map(policy.codec.prompt, contents) for _ in range(samples)]
        if not encoded:
            return []
        with sampling_with(policy, max_new_tokens, temperature, beta):
            if reward:
                return best_of_n(policy, encoded, partial(score, from_function(reward)), best_of, rng)
            return sample(policy, encoded, rng).texts

    def save(self, folder: str | Path) -> None:
        save_policy(self._policy, Path(folder))


@contextmanager
def sampling_with(
    policy: Policy, max_new_tokens: int | None, temperature: float | None, beta: float | None
) -> Iterator[None]:
    generation = policy.generation
    longest = generation.max_new_tokens if max_new_tokens is None else max_new_tokens
    temperature = generation.temperature if temperature is None else temperature
    if longest < 1 or not temperature >= 0:
        raise InputError("max_new_tokens must be at least 1, and temperature at least 0.")
    stop_after = min(generation.stop_after, longest - 1)
    policy.generation = replace(generation, max_new_tokens=longest, temperature=temperature, stop_after=stop_after)
    try:
        with nullcontext() if beta is None else policy.steered(beta):
            yield
    finally:
        policy.generation = generation
