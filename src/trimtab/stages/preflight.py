"""Find what is wrong with a config's models, scorers and data before any weights are loaded."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trimtab.config.schema import Config
from trimtab.config.scorers import ScorerSpec
from trimtab.data.codec import Codec
from trimtab.data.demonstrations import write_demonstrations
from trimtab.data.records import Reader
from trimtab.data.sources import Sources
from trimtab.data.tally import Report
from trimtab.errors import InputError
from trimtab.methods.memory import policy_peak, reward_peak, sft_peak
from trimtab.models.hardware import best_device, uses_bf16
from trimtab.models.memory import Size
from trimtab.scorers.loading import Scorers
from trimtab.stages.base_model import base_model, check_new_tokens
from trimtab.stages.tokenize import prepare


def check_models(config: Config, sources: Sources) -> None:
    codec = Codec.load(base_model(config.model, config.data, sources, weights=False))
    codec.room_for_prompt(config.generation.max_new_tokens)
    check_new_tokens(config.model, config.data, sources, bool(config.data.demonstrations and not config.sft.lora_rank))
    for spec in filter(None, _scorers(config)):
        spec.check(Scorers(sources))
    _check_columns(config, sources)


def check_data(config: Config, sources: Sources) -> Report:
    with tempfile.TemporaryDirectory(dir=sources.scratch) as folder:
        report, data = {}, config.data
        if data.demonstrations:
            codec = Codec.load(base_model(config.model, data, sources, weights=False), data.prompt_template)
            report = write_demonstrations(data, sources, codec, Path(folder))
        return report | prepare(config, sources, [], Path(folder))


def estimate_memory(config: Config, sources: Sources, report: Report) -> dict[str, float]:
    """The gigabytes that each training stage needs in one process, on this computer's hardware."""
    bf16, generation = uses_bf16(config.precision, best_device()), config.generation
    tokens = {role: part["tokens"]["p90"] for role, part in report.items()}
    response = tokens.get("prompts", 1) + generation.max_new_tokens
    peaks, scorer = {}, None
    if config.trains_reward:
        scorer = Size.of_reward_model(sources.model(config.backbone, weights=False))
        comparison = config.label.samples * response if config.label else 2 * tokens["preferences"]
        peaks["train-reward"] = reward_peak(scorer, config.reward_training, comparison, bf16)
    size = Size.of(sources.model(config.model, weights=False))
    if config.data.demonstrations:
        peaks = {"sft": sft_peak(size, config.sft, tokens["demonstrations"], bf16), **peaks}
    if config.tunes_policy:
        row = tokens.get(config.policy.learns_from, response) if config.policy.learns_from != "prompts" else response
        peaks["tune-policy"] = policy_peak(
            size, config.policy, generation, row * (1 + (config.policy_data == "preferences")), bf16, scorer
        )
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


def _check_columns(config: Config, sources: Sources) -> None:
    """Refuse prompts that lack a column which a scorer needs."""
    needed = {name for spec in filter(None, _scorers(config)) for name in spec.needed_columns(Scorers(sources))}
    if not needed:
        return
    reader, found = Reader(config.data.columns), set[str]()
    for row in reader.rows(sources.data(config.data.prompts)) if config.data.prompts else ():
        found.update(reader.other_columns(row))
    if missing := sorted(name for name in needed if name.casefold() not in map(str.casefold, found)):
        raise InputError(
            f"A scorer needs the column {missing[0]}, but the other columns of data.prompts are: "
            f"{', '.join(sorted(found)) or 'none'}. Add it there, or mend the name."
        )
