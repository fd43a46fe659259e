"""A tuned model, as Python users and MLflow see it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from trimtab.data.adapter_folders import Base, is_adapter
from trimtab.data.content import Content
from trimtab.errors import InputError
from trimtab.models.policy import Policy
from trimtab.models.policy_files import load_policy, save_policy
from trimtab.sampling.answering import answering, best_of_n
from trimtab.scorers.base import TextFunction, from_function
from trimtab.scorers.scoring import score
from trimtab.training.randomness import generator

if TYPE_CHECKING:
    from trimtab.models.adapters import Adapter

MOST_RESPONSES = 10**6


class TunedModel:
    def __init__(
        self, policy: Policy, metrics: dict[str, float] | None = None, adapter: "Adapter | None" = None
    ) -> None:
        self.policy, self.metrics, self._adapter = policy, metrics or {}, adapter
        self.plan: dict[str, dict[str, Any]] = {}  # the settings that `tune` derived

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Load a model's folder, or an adapter's. The adapter's base model is fetched from wherever it is."""
        if not is_adapter(folder):
            return cls(load_policy(folder))
        # Imported here, so that a merged model is served without the pipeline's packages.
        from trimtab.config.schema import default_tracking_uri
        from trimtab.data.sources import temporary_sources

        with temporary_sources(default_tracking_uri()) as sources:
            return cls(load_policy(sources.with_base(folder.absolute())))

    @classmethod
    def from_tuning(cls, policy: Policy, metrics: dict[str, float], base: Base | None = None) -> Self:
        """Wrap a policy that has just been tuned. Given its `base`, `save` will write only its adapter."""
        adapter = None
        if base:
            from trimtab.models.adapters import Adapter

            adapter = Adapter.of(policy.lm, base)
        policy.make_plain()
        return cls(policy, metrics, adapter)

    @property
    def model(self) -> Any:
        """The transformers model, without any steering heads."""
        return self.policy.lm

    @property
    def tokenizer(self) -> Any:
        return self.policy.codec.tokenizer

    def generate(
        self,
        prompts: Content | Sequence[Content],
        *,
        samples: int = 1,
        seed: int = 0,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        beta: float | None = None,
        best_of: int = 1,
        reward: TextFunction | None = None,
    ) -> list[str]:
        """`samples` responses to each prompt in turn. A chat model ends its own answers, unless given a limit."""
        if min(samples, best_of) < 1 or (best_of > 1 and not reward):
            raise InputError("samples and best_of must be at least 1, and best_of needs a reward.")
        check_count(samples, best_of)
        policy, rng = self.policy, generator("generate", seed)
        is_one = isinstance(prompts, str) or (len(prompts) > 0 and all(isinstance(each, dict) for each in prompts))
        contents = cast(Sequence[Content], [prompts] if is_one else prompts)
        encoded = [prompt for prompt in map(policy.codec.prompt, contents) for _ in range(samples)]
        if not encoded:
            return []
        with answering(policy, rng, max_new_tokens, temperature, beta) as answer:
            if reward:
                return best_of_n(answer, encoded, partial(score, from_function(reward)), best_of)
            return answer(encoded).texts

    def save(self, folder: str | Path) -> None:
        save_policy(self.policy, Path(folder), self._adapter)


def check_count(samples: int, best_of: int) -> None:
    if samples * best_of > MOST_RESPONSES:
        raise InputError(f"samples times best_of is over {MOST_RESPONSES:,} responses to one prompt. Ask for fewer.")
