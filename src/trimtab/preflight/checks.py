"""Find what is wrong with a planned config's models, scorers and data, before any weights are loaded."""

import json
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle, islice
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from trimtab.config.schema import Config
from trimtab.config.scorers import ScorerSpec
from trimtab.data.codec import Codec
from trimtab.data.content import Prompt
from trimtab.data.demonstrations import write_demonstrations
from trimtab.data.records import Reader
from trimtab.data.roles import Exchange, Roles, columns_json
from trimtab.data.sources import Sources
from trimtab.data.tally import Report
from trimtab.errors import InputError, TransientError
from trimtab.evaluation.suites import read_suites
from trimtab.methods.teachers import check_local_teacher
from trimtab.models.families import check_policy, check_reward_backbone
from trimtab.models.lineage import Origin
from trimtab.models.roles import check_new_tokens, original_codec
from trimtab.rollouts.environment import Environment
from trimtab.sampling.sampler import check_engine
from trimtab.scorers.base import Completions
from trimtab.scorers.loading import Scorers
from trimtab.stages.tokenize import prepare

log = logging.getLogger(__name__)

MADE_UP = [" This is a trial response.", " Yes, it is good. The answer is 42", " no\nidea, sorry!"]


def check_models(config: Config, sources: Sources) -> None:
    check_engine(config.generation.engine, resolve_name(config.policy.policy_class), config.platform is not None)
    if config.trains_reward:
        check_reward_backbone(sources.model(config.backbone, weights=False), config.backbone)
    codec, context = original_codec(config, sources), _context(config, sources)
    codec.room_for_prompt(config.generation.max_new_tokens)
    check_new_tokens(config.model, config.data, sources, bool(config.data.demonstrations))
    for where, specs, prompts in _scorers_with_prompts(config, sources, codec):
        for spec in specs.values():
            spec.check(context)
        if where == "data.prompts":
            _check_corpus_scorer(config, context)
        _check_columns(where, {name for spec in specs.values() for name in spec.needed_columns(context)}, prompts)
    _check_drift_limit(config, sources)
    check_teacher(config, sources)


def check_teacher(config: Config, sources: Sources) -> None:
    if not (named := config.policy.named_teacher()):
        return
    codec, generation = original_codec(config, sources), config.generation
    if isinstance(named, str):
        check_policy(folder := sources.model(named, weights=False), named)
        check_local_teacher(codec, Codec.load(folder), config.data.max_length + generation.max_new_tokens)
        return
    if generation.temperature != 1:
        raise InputError("A server gives a teacher's probabilities at temperature 1. Remove generation.temperature.")
    try:
        named.load(_context(config, sources)).check(codec)
    except TransientError as fault:
        if not config.platform:
            raise
        log.warning("The teacher is not checked, since its server may be in reach only of the cluster. %s", fault)


def check_environment(config: Config, sources: Sources) -> list[dict[str, Any]]:
    """Return the tools' schemas. No tool is called, since it may act on the world."""
    if not config.environment:
        return []
    environment = Environment.of(config.environment, sources, config.data.max_length)
    try:
        described = environment.description
    except TransientError as fault:
        if not config.platform:
            raise
        log.warning("The tools are not checked, since their server may be in reach only of the cluster. %s", fault)
        return []
    if config.rewarded_by_environment and not described.rewards:
        raise InputError("There is nothing to learn from. Give the environment a get_reward(), or set reward.scorer.")
    try:
        environment.check(original_codec(config, sources), config.generation.max_new_tokens)
    except InputError as fault:
        raise InputError(f"{config.model} cannot act in this environment: {fault}") from fault
    return described.tools


def check_data(config: Config, sources: Sources) -> Report:
    with tempfile.TemporaryDirectory(dir=sources.scratch) as folder:
        report = {}
        if config.data.demonstrations:
            report = write_demonstrations(config.data, sources, original_codec(config, sources), Path(folder))
        return report | prepare(config, sources, [], Path(folder))


def try_scorers(config: Config, sources: Sources) -> dict[str, list[float | None]]:
    """Return what each scorer that needs no weights gives to a few made-up responses, by its key in the config."""
    codec, context = original_codec(config, sources), _context(config, sources)
    tried: dict[str, list[float | None]] = {}

    def batch(prompts: list[Prompt], responses: list[str]) -> Completions:
        ids = [codec.ids(text) or [codec.start] for text in responses]
        contents, columns = [each.content for each in prompts], [each.columns for each in prompts]
        return Completions(contents, responses, ids, [True] * len(ids), columns, config.generation.max_new_tokens)

    for _, specs, prompts in _scorers_with_prompts(config, sources, codec):
        first = list(islice(cycle(prompts), len(MADE_UP))) if specs else []
        for key, spec in specs.items():
            if config.environment and spec.reads_conversations:
                continue
            try:
                scores = spec.try_on(context, batch(first, MADE_UP))
            except InputError as fault:
                raise InputError(f"{key} failed when it was tried on made-up responses. {fault}") from fault
            if scores is None:
                continue
            tried.setdefault(key, [None if math.isnan(value) else value for value in scores.values])
            try:
                spec.try_on(context, batch(first[:1], [""]))
            except InputError as fault:
                log.warning(
                    "%s fails on an empty response, which would end the run if a model gave one. %s", key, fault
                )
    return tried


def _context(config: Config, sources: Sources) -> Scorers:
    return Scorers(sources, config.data.prompt_template)


def _scorers_with_prompts(
    config: Config, sources: Sources, codec: Codec
) -> Iterator[tuple[str, Mapping[str, ScorerSpec], Iterable[Prompt]]]:
    """Yield the run's own prompts and then each suite's: their key in the config, their scorers, and the prompts."""
    roles = Roles(config.data, sources, Reader.of(config.data, codec.tokenizer))

    def with_columns(rows: Iterable[tuple[Exchange, bool]]) -> Iterator[Prompt]:
        return (Prompt(each.prompt, [], json.loads(columns_json(roles.columns(each)))) for each, _ in rows)

    yield "data.prompts", config.scorers, with_columns(roles.prompts())
    if config.data.validation:
        yield "data.validation", config.scorers, with_columns(roles.validation_prompts())
    for name, suite in read_suites(config, sources).items():
        key = f"evaluate.suites.{name}"
        yield f"{key}.prompts", config.evaluate.suites[name].scorer.leaves(f"{key}.scorer"), suite


def _check_corpus_scorer(config: Config, context: Scorers) -> None:
    """Refuse a reward that needs more than text, if it is to score a corpus."""
    if not (config.learns_from_texts and config.reward.scorer):
        return
    for key, spec in config.reward.scorer.leaves("reward.scorer").items():
        if (columns := spec.needed_columns(context)) or spec.needs_tokens(context):
            needed = f"the column {min(columns)}" if columns else "sampled tokens"
            raise InputError(
                f"{key} needs {needed}, but policy.method: {config.policy.method} scores data.texts as text alone. "
                "Use another scorer, or a method that samples."
            )


def _check_columns(where: str, needed: set[str], prompts: Iterable[Prompt]) -> None:
    found = {name for prompt in prompts for name in prompt.columns} if needed else set()
    if missing := [name for name in needed if name.casefold() not in map(str.casefold, found)]:
        raise InputError(
            f"A scorer needs the column {min(missing)}, but the other columns of {where} are: "
            f"{', '.join(sorted(found)) or 'none'}. Add it there, or mend the name."
        )


def _check_drift_limit(config: Config, sources: Sources) -> None:
    limits = config.promote.limits if config.promote else {}
    bounds_drift = any(name.removeprefix("evaluate/").startswith("kl_original") for name in limits)
    goes_on = config.data.demonstrations or config.start == "champion"
    if bounds_drift and not (goes_on or Origin.read(sources.model(config.model, weights=False))):
        raise InputError(
            "promote.limits: this run will not measure kl_original, since it starts from a model that trimtab has not "
            "tuned, and has no demonstrations. Use kl."
        )
