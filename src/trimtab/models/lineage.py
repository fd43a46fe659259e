"""A policy's provenance. It is saved in the policy's folder, so the model registry holds it too."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trimtab.store.artifacts import ORIGIN
from trimtab.versions import from_json


@dataclass(frozen=True)
class Origin:
    base: str
    original: dict[str, Any]  # `model` and `pin` of the first base model, when each run tunes the last one's result
    trained_prompts: list[int]  # the `prompt_id` of each prompt that this policy or an ancestor was tuned on
    normalize: str | None  # the URI of the `normalize` artifact
    target: dict[str, Any] | None  # the distribution that tuning aimed at
    scorers: dict[str, Any]  # the input of `Scorers.as_recorded`

    @property
    def base_id(self) -> str:
        """What tells the base model from others. An original model is known by its content, since it may move."""
        return self.original["pin"]["digest"] if self.base == self.original["model"] else self.base

    @classmethod
    def read(cls, policy: Path) -> Self | None:
        path = policy / ORIGIN
        return cls(**from_json(path.read_bytes(), path)) if path.exists() else None


def tuned_by(stages: Collection[str]) -> str:
    """Return which of these stages made the model that is evaluated and promoted."""
    return "tune-policy" if "tune-policy" in stages else "sft"
