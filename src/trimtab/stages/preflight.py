"""Find what is wrong with a config's models, scorers and data before any weights are loaded."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trimtab.config.schema import Config
from trimtab.config.scorers import ScorerSpec
from trimtab.data.codec import Codec
from trimtab.data.preparation import Report
from trimtab.data.sources import Sources
from trimtab.methods.memory import policy_peak, reward_peak
from trimtab.models.hardware import best_device, uses_bf16
from trimtab.models.memory import Size
from trimtab.scorers.loading import Scorers
from trimtab.stages.tokenize import prepare


def check_models(config: Config, sources: Sources) -> None:
    codec = Codec.load(sources.model(config.model, weights=False))
    codec.room_for_prompt(config.generation.max_new_tokens)
    for ending in config.generation.stop:
        codec.tokens_ending_in(ending)
    for spec in filter(None, _scorers(config)):
        spec.check(Scorers(sources))


def check_data(config: Config, sources: Sources) -> Report:
    with tempfile.TemporaryDirectory(dir=sources.scratch) as folder:
        return prepare(config, sources, [], Path(folder))


def estimate_memory(config: Config, sources: Sources, report: Report) -> dict[str, float]:
    """The gigabytes that each training stage needs in one process, on this computer's hardware."""
    bf16, generation = uses_bf16(config.precision, best_device()), config.generation
    tokens = {role: part["tokens"]["p90"] for role, part in report.items()}
    response = tokens.get("prompts", 1) + generation.max_new_tokens
    peaks, scorer = {}, None
    if config.trains_reward:
        scorer = Size.of(sources.model(config.backbone, weights=False))
        comparison = config.label.samples * response if config.label else 2 * tokens["preferences"]
        peaks["train-reward"] = reward_peak(scorer, config.reward_training, comparison, bf16)
    size, row = (
        Size.of(sources.model(config.model, weights=False)),
        tokens["texts"] if config.learns_from_texts else response,
    )
    peaks["tune-policy"] = policy_peak(size, config.policy, generation, row, bf16, scorer)
    return {stage: round(peak / 1e9, 1) for stage, peak in peaks.items()}


@contextmanager
def quietly() -> Iterator[None]:
    """For a check whose warnings a stage will give again."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _scorers(config: Config) -> Iterator[ScorerSpec | None]:
    yield from (config.label.scorer if config.label else None, config.reward.scorer, config.evaluate.judge)
    yield from (each.scorer for each in (config.policy.named_constraints() | config.policy.named_features()).values())
