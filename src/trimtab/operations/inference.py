"""Score a file's rows with a reward, and answer a file's prompts with a policy."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trimtab.config.environment import EnvironmentSettings
from trimtab.config.reading import checked
from trimtab.config.scorers import ConstraintSpec
from trimtab.data.batching import batched
from trimtab.data.content import Prompt
from trimtab.data.records import Reader
from trimtab.data.rows import Row, blaming
from trimtab.data.sources import Sources
from trimtab.errors import InputError
from trimtab.methods.quasi_rejection import QuasiRejection
from trimtab.methods.target import Target
from trimtab.models.lineage import Origin
from trimtab.models.policy import Policy
from trimtab.models.policy_files import frozen_policy, load_policy
from trimtab.rollouts.environment import Environment
from trimtab.rollouts.source import RolloutSource, loaded, sample_table
from trimtab.sampling.answering import answering, best_of_n, limit_for
from trimtab.sampling.sampler import sampling_as
from trimtab.scorers.base import Completions, Scorer
from trimtab.scorers.learned import RewardModelSpec
from trimtab.scorers.loading import Scorers
from trimtab.scorers.scoring import Constraint, score
from trimtab.store.artifacts import Artifact
from trimtab.training.randomness import generator
from trimtab.tuned import check_count

ROWS_AT_ONCE = 256


def scored_rows(sources: Sources, reward: str, file: str) -> Iterator[dict[str, Any]]:
    reader, files = Reader({}), sources.data(file)
    for row in reader.rows(files, trees=False):  # a bad row is found before any is scored
        reader.exchange(row)
    # In bf16, a score would move a little with the rows beside it.
    scorer = Scorers(sources, precision="fp32").load(RewardModelSpec(reward_model=reward))
    for rows in batched(reader.rows(files, trees=False), ROWS_AT_ONCE):
        prompts, responses = zip(*map(reader.exchange, rows), strict=True)
        scores = scorer(Completions(list(prompts), list(responses), columns=[row.cells for row in rows]))
        for row, value in zip(rows, scores.values, strict=True):
            yield row.cells | {"score": None if math.isnan(value) else value}


@dataclass(frozen=True)
class Sampling:
    samples: int = 1
    seed: int = 0
    max_new_tokens: int | None = None
    temperature: float | None = None
    beta: float | None = None
    best_of: int = 1
    reward: str | None = None
    acceptance: float | None = None  # asks for quasi-rejection sampling
    environment: EnvironmentSettings | None = None


def generated_rows(sources: Sources, source: str, file: str, how: Sampling) -> Iterator[dict[str, Any]]:
    check_count(how.samples, how.best_of)
    reader, files = Reader({}), sources.data(file)
    if not sum(1 for _ in map(reader.prompt, reader.rows(files))):  # a bad row is found before the model loads
        raise InputError(f'{file} has no prompts. For an empty one, write {{"prompt": ""}}.')
    if how.acceptance and (how.best_of > 1 or how.temperature is not None or how.max_new_tokens):
        raise InputError("--qrs samples the target as it was tuned, so leave the other sampling flags out.")
    if (artifact := _artifact(source)) and artifact.manifest.stage not in ("sft", "tune-policy"):
        raise InputError(f"{source} is from {artifact.manifest.stage}. Use tune-policy's URI, or sft's.")
    folder = sources.model(source)
    policy, origin, rng = load_policy(folder), Origin.read(folder), generator("generate", how.seed)
    reader = Reader({}, policy.codec.tokenizer)  # a `system` column becomes a turn only for a chat model
    encoded = [_checked_prompt(policy, reader, row, how.max_new_tokens) for row in reader.rows(files)]
    if how.environment:
        yield from _conversations(policy, Environment.of(how.environment, sources), encoded, how, rng)
        return
    reward = _reward(sources, how.reward, artifact, origin) if how.best_of > 1 or how.acceptance else None
    if how.best_of > 1 and not reward:
        raise InputError("--best-of needs a reward, and this policy was tuned without one. Pass --reward.")
    rejection = _rejection(sources, policy, origin, reward, rng) if how.acceptance else None

    with answering(policy, rng, how.max_new_tokens, how.temperature, how.beta) as answer:
        for chunk in batched(encoded, max(1, ROWS_AT_ONCE // how.samples)):
            prompts = [prompt for prompt in chunk for _ in range(how.samples)]
            if rejection and how.acceptance:
                texts = [text for prompt in chunk for text in rejection.sample(prompt, how.samples, how.acceptance)]
            elif reward:
                texts = best_of_n(answer, prompts, partial(score, reward), how.best_of)
            else:
                texts = answer(prompts).texts
            yield from ({"prompt": p.content, "response": text} for p, text in zip(prompts, texts, strict=True))


def _conversations(
    policy: Policy, environment: Environment, prompts: list[Prompt], how: Sampling, rng: torch.Generator
) -> Iterator[dict[str, Any]]:
    tuned = policy.generation
    temperature = tuned.temperature if how.temperature is None else how.temperature
    generation = replace(tuned, max_new_tokens=how.max_new_tokens or tuned.max_new_tokens, temperature=temperature)
    source = RolloutSource(generation, {}, environment=environment)
    with sampling_as(policy, generation), nullcontext() if how.beta is None else policy.steered(how.beta):
        for chunk in batched((prompt for prompt in prompts for _ in range(how.samples)), ROWS_AT_ONCE):
            yield from sample_table(source.sample(policy, chunk, rng))


def _checked_prompt(policy: Policy, reader: Reader, row: Row, max_new_tokens: int | None) -> Prompt:
    content = reader.prompt(row)
    with blaming(row):
        prompt = policy.codec.prompt(content, columns=reader.other_columns(row))
        limit_for(policy, prompt, max_new_tokens)
    return prompt


def _reward(sources: Sources, given: str | None, policy: Artifact | None, origin: Origin | None) -> Scorer | None:
    if given:
        return Scorers(sources).load(RewardModelSpec(reward_model=given))
    if not (origin and origin.normalize):
        return None
    return Scorers(sources).normalized(policy.input("normalize") if policy else Artifact.open(origin.normalize))


def _rejection(
    sources: Sources, policy: Policy, origin: Origin | None, reward: Scorer | None, rng: torch.Generator
) -> QuasiRejection:
    """Rebuild the target distribution that the policy's method recorded."""
    if not (origin and origin.target):
        raise InputError(
            "--qrs needs a target distribution. Use a policy that was tuned to constraints, or with a KL penalty."
        )
    scorers, saved = Scorers(sources).as_recorded(origin.scorers), origin.target
    specs = [checked(ConstraintSpec, spec, "the policy's target") for spec in saved["constraints"]]
    target = Target([Constraint(scorers.feature(spec.name, spec), spec.wanted) for spec in specs], saved["beta"])
    target.coefficients.copy_(torch.tensor(saved["coefficients"], dtype=torch.float64))
    target.pointwise.copy_(torch.tensor(saved["pointwise"]))
    base = frozen_policy(scorers.sources.model(origin.base), scorers.template, policy.generation, "auto")
    return QuasiRejection(policy, RolloutSource(policy.generation, loaded(reward=reward), base), target, rng)


def _artifact(source: str) -> Artifact | None:
    return Artifact.at(source) if source.startswith("s3://") or Path(source).is_absolute() else None
