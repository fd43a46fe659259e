"""Where a policy came from. The record travels in its folder, into the registry too."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow.parquet as pq

from trimtab.data.split import prompt_id
from trimtab.stages.job import Job
from trimtab.training.loop import Learner
from trimtab.versions import from_json

ORIGIN = "_origin.json"  # it holds paths, which the underscore keeps out of the policy's digest


@dataclass(frozen=True)
class Origin:
    base: str
    original: dict[str, Any]  # `model` and `pin`, of the first base in a line of runs
    trained_prompts: list[int]  # by `prompt_id`, the ancestors' too
    normalize: str | None  # the artifact's URI
    target: dict[str, Any] | None  # the distribution that tuning aimed at
    scorers: dict[str, Any]  # what `Scorers.as_recorded` takes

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
