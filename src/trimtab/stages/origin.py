"""A policy's provenance. It is saved in the policy's folder, so the model registry holds it too."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from trimtab.versions import from_json

if TYPE_CHECKING:
    from trimtab.stages.job import Job  # imports torch

ORIGIN = "_origin.json"  # the underscore keeps it out of the policy's digest, since it holds paths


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


def record_origin(job: "Job", trained_prompts: Iterable[int], target: dict[str, Any] | None = None) -> None:
    config = job.config
    parent = Origin.read(job.input("sft") if "sft" in job.inputs else job.sources.model(config.model))
    itself = {"model": config.model, "pin": asdict(job.sources.pin("model", config.model))}
    origin = Origin(
        base=job.inputs["sft"].uri if "sft" in job.inputs else config.model,
        original=parent.original if parent else itself,
        trained_prompts=sorted({*trained_prompts, *(parent.trained_prompts if parent else ())}),
        normalize=job.inputs["normalize"].uri if "normalize" in job.inputs else None,
        target=target,
        scorers=job.scorers.record(),
    )
    job.write(ORIGIN, vars(origin))
