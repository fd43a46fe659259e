"""A policy's provenance. It is saved in the policy's folder, so the model registry holds it too."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow.parquet as pq

from trimtab.data.split import prompt_id
from trimtab.stages.job import Job
from trimtab.training.loop import Learner
from trimtab.versions import from_json

ORIGIN = "_origin.json"  # the underscore keeps it out of the policy's digest, since it holds paths


@dataclass(frozen=True)
class Origin:
    base: str
    original: dict[str, Any]  # `model` and `pin` of the first base model, when each run tunes the last one's result
    trained_prompts: list[int]  # the `prompt_id` of each prompt that this policy or an ancestor was tuned on
    normalize: str | None  # the URI of the `normalize` artifact
    target: dict[str, Any] | None  # the distribution that tuning aimed at
    scorers: dict[str, Any]  # the input of `Scorers.as_recorded`

    @classmethod
    def read(cls, policy: Path) -> Self | None:
        path = policy / ORIGIN
        return cls(**from_json(path.read_bytes(), path)) if path.exists() else None


def record_origin(job: Job, learner: Learner[Any]) -> None:
    config = job.config
    parent = Origin.read(job.sources.model(config.model))
    itself = {"model": config.model, "pin": asdict(job.sources.pin("model", config.model))}
    origin = Origin(
        base=config.model,
        original=parent.original if parent else itself,
        trained_prompts=sorted(_trained_prompts(job) | set(parent.trained_prompts if parent else ())),
        normalize=job.inputs["normalize"].uri if "normalize" in job.inputs else None,
        target=_target(job, learner),
        scorers=job.scorers.record(),
    )
    job.write(ORIGIN, vars(origin))


def _trained_prompts(job: Job) -> set[int]:
    if "cache-rewards" not in job.inputs:
        return {prompt_id(prompt.content) for prompt in job.prompts.tuning}
    table = pq.read_table(job.input("cache-rewards"), columns=["opening_id"], filters=[("held_out", "=", False)])
    return set(table["opening_id"].to_pylist())


def _target(job: Job, learner: Learner[Any]) -> dict[str, Any] | None:
    constraints = [spec.model_dump() | {"name": name} for name, spec in job.config.policy.named_constraints().items()]
    return (target := learner.describe_target()) and {"constraints": constraints, **target}
