"""Find what is wrong with a config's models, scorers and data before any weights are loaded.

The config must have been planned.
"""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name

from trimtab.config.schema import Config
from trimtab.data.codec import Codec
from trimtab.data.demonstrations import write_demonstrations
from trimtab.data.preparation import Preparation
from trimtab.data.records import Reader
from trimtab.data.sources import Sources
from trimtab.data.tally import Report
from trimtab.errors import InputError
from trimtab.evaluation.suites import check_gate, read_suites
from trimtab.models.families import check_reward_backbone
from trimtab.models.roles import check_new_tokens, original_model
from trimtab.preflight.advice import warn_of_long_warmups, warn_of_short_limits
from trimtab.preflight.trial import try_scorers, tuning_prompts
from trimtab.sampling.sampler import check_engine
from trimtab.scorers.loading import Scorers
from trimtab.stages.tokenize import prepare


def check_models(config: Config, sources: Sources) -> None:
    check_engine(config.generation.engine, resolve_name(config.policy.policy_class), config.platform is not None)
    if config.trains_reward:
        check_reward_backbone(sources.model(config.backbone, weights=False), config.backbone)
    codec = Codec.load(original_model(config.model, config.data, sources, weights=False))
    codec.room_for_prompt(config.generation.max_new_tokens)
    check_new_tokens(config.model, config.data, sources, bool(config.data.demonstrations and not config.sft.lora_rank))
    for spec in config.scorers.values():
        spec.check(Scorers(sources))
    _check_corpus_scorer(config, sources)
    _check_columns(config, sources)
    check_gate(config, sources)


def check_data(config: Config, sources: Sources) -> Report:
    with tempfile.TemporaryDirectory(dir=sources.scratch) as folder:
        report, data = {}, config.data
        if data.demonstrations:
            codec = Codec.of(original_model(config.model, data, sources, weights=False), data)
            report = write_demonstrations(data, sources, codec, Path(folder))
        return report | prepare(config, sources, [], Path(folder))


def check_scorers(config: Config, sources: Sources) -> dict[str, list[float | None]]:
    """Return what the scorers give to a few trial responses."""
    if not (specs := config.scorers) and not config.evaluate.suites:
        return {}
    preparation = _preparation(config, sources)
    tried = try_scorers(config, specs, preparation, tuning_prompts(preparation)) if specs else {}
    for name, prompts in read_suites(config, sources).items():
        specs = config.evaluate.suites[name].scorer.leaves(f"evaluate.suites.{name}.scorer")
        tried |= try_scorers(config, specs, preparation, prompts)
    return tried


def advise(config: Config, sources: Sources, report: Report) -> None:
    """Warn of settings that would waste the run. `report` is that of `check_data`, or empty."""
    with suppress(InputError):  # bad data is for the stage that reads it all to explain
        warn_of_short_limits(config, _preparation(config, sources))
    warn_of_long_warmups(config, report)


@contextmanager
def quietly() -> Iterator[None]:
    """For a check whose warnings a stage will give again."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _preparation(config: Config, sources: Sources) -> Preparation:
    model = original_model(config.model, config.data, sources, weights=False)
    return Preparation(config.data, sources, Codec.of(model, config.data))


def _check_corpus_scorer(config: Config, sources: Sources) -> None:
    """Refuse a reward that needs more than text, if it is to score a corpus."""
    if not (config.learns_from_texts and config.reward.scorer):
        return
    for key, spec in config.reward.scorer.leaves("reward.scorer").items():
        columns = sorted(spec.needed_columns(Scorers(sources)))
        if columns or spec.needs_tokens(Scorers(sources)):
            needed = f"the column {columns[0]}" if columns else "sampled tokens"
            raise InputError(
                f"{key} needs {needed}, but policy.method: {config.policy.method} scores data.texts as text alone. "
                "Use another scorer, or a method that samples."
            )


def _check_columns(config: Config, sources: Sources) -> None:
    """Refuse prompts that lack a column which a scorer needs."""
    needed = {name for spec in config.scorers.values() for name in spec.needed_columns(Scorers(sources))}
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
