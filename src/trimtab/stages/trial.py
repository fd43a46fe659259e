"""Try a config's scorers on a few of its prompts. No weights are loaded, so the responses are made up."""

import json
import logging
import math
from collections.abc import Mapping
from itertools import cycle, islice

from trimtab.config.schema import Config
from trimtab.config.scorers import ScorerSpec
from trimtab.data.preparation import Preparation, columns_json
from trimtab.errors import InputError
from trimtab.scorers.base import Completions
from trimtab.scorers.loading import Scorers

log = logging.getLogger(__name__)

RESPONSES = [" This is a trial response.", " Yes, it is good. The answer is 42", " no\nidea, sorry!"]


def try_scorers(
    config: Config, specs: Mapping[str, ScorerSpec], preparation: Preparation
) -> dict[str, list[float | None]]:
    """Return the scores of each scorer that could be tried, by its key in the config."""
    context, tried = Scorers(preparation.sources, config.data.prompt_template), {}
    usual, empty = _batch(config, preparation, RESPONSES), _batch(config, preparation, [""])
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


def _batch(config: Config, preparation: Preparation, responses: list[str]) -> Completions:
    rows = list(islice(cycle(preparation.prompts()), len(responses)))
    return Completions(
        prompts=[prompt for _, prompt in rows],
        responses=responses,
        ids=[preparation.codec.ids(text) or [preparation.codec.start] for text in responses],
        finished=[True] * len(responses),
        columns=[json.loads(columns_json(preparation.columns(row))) for row, _ in rows],
        max_new_tokens=config.generation.max_new_tokens,
    )
