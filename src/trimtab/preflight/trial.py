"""Try a config's scorers on a few of its prompts. No weights are loaded, so the responses are made up."""

import json
import logging
import math
from collections.abc import Iterable, Mapping
from itertools import cycle, islice

from trimtab.config.schema import Config
from trimtab.config.scorers import ScorerSpec
from trimtab.data.content import Prompt
from trimtab.data.preparation import Preparation, columns_json
from trimtab.errors import InputError
from trimtab.scorers.base import Completions
from trimtab.scorers.loading import Scorers

log = logging.getLogger(__name__)

RESPONSES = [" This is a trial response.", " Yes, it is good. The answer is 42", " no\nidea, sorry!"]


def tuning_prompts(preparation: Preparation) -> Iterable[Prompt]:
    for row, content in preparation.prompts():
        yield Prompt(content, [], json.loads(columns_json(preparation.columns(row))))


def try_scorers(
    config: Config, specs: Mapping[str, ScorerSpec], preparation: Preparation, prompts: Iterable[Prompt]
) -> dict[str, list[float | None]]:
    """Return the scores of each scorer that could be tried, by its key in the config."""
    context, tried = Scorers(preparation.sources, config.data.prompt_template), {}
    first = list(islice(cycle(prompts), len(RESPONSES)))
    usual, empty = _batch(config, preparation, first, RESPONSES), _batch(config, preparation, first[:1], [""])
    for key, spec in specs.items():
        try:
            scores = spec.try_on(context, usual)
        except InputError as fault:
            raise InputError(f"{key} failed when it was tried on made-up responses. {fault}") from fault
        if scores is None:
            continue
        tried[key] = [None if math.isnan(value) else value for value in scores.values]
        try:
            spec.try_on(context, empty)
        except InputError as fault:
            log.warning("%s fails on an empty response, which would end the run if a model gave one. %s", key, fault)
    return tried


def _batch(config: Config, preparation: Preparation, prompts: list[Prompt], responses: list[str]) -> Completions:
    return Completions(
        prompts=[prompt.content for prompt in prompts],
        responses=responses,
        ids=[preparation.codec.ids(text) or [preparation.codec.start] for text in responses],
        finished=[True] * len(responses),
        columns=[prompt.columns for prompt in prompts],
        max_new_tokens=config.generation.max_new_tokens,
    )
