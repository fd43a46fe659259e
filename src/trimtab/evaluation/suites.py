"""The prompts and scorers of `evaluate.suites`."""

from collections.abc import Sequence
from functools import partial

from trimtab.config.schema import Config
from trimtab.data.content import Prompt
from trimtab.data.records import Reader
from trimtab.data.rows import blaming
from trimtab.data.sources import Sources
from trimtab.data.truncation import fit_prompts
from trimtab.errors import InputError
from trimtab.models.policy import Policy
from trimtab.models.roles import original_codec
from trimtab.rollouts.source import Loaders
from trimtab.scorers.loading import Scorers


def read_suites(config: Config, sources: Sources) -> dict[str, list[Prompt]]:
    if not config.evaluate.suites:
        return {}
    data = config.data
    codec = original_codec(config, sources)
    reader = Reader.of(data, codec.tokenizer)
    suites: dict[str, list[Prompt]] = {}
    for name, suite in config.evaluate.suites.items():
        suites[name] = []
        for row in reader.rows(sources.data(suite.prompts)):
            content, columns = reader.prompt(row), reader.other_columns(row)
            with blaming(row):
                suites[name].append(codec.prompt(content, columns=columns))
        if not suites[name]:
            raise InputError(f"evaluate.suites.{name}: {suite.prompts} has no prompts. Add some, or remove the suite.")
        limit = codec.room_for_prompt(config.generation.max_new_tokens, data.max_length)
        suites[name] = fit_prompts(codec, suites[name], limit, f"evaluate.suites.{name}")
    return suites


def suite_scorer(config: Config, scorers: Scorers, name: str) -> Loaders:
    """Rollouts hold its scores under `score`."""
    return {"score": partial(scorers.load, config.evaluate.suites[name].scorer)}


def encoded_for(policy: Policy, prompts: Sequence[Prompt], max_length: int) -> list[Prompt]:
    """Encode prompts with the policy's own tokenizer and templates, which need not be this run's."""
    limit = policy.codec.room_for_prompt(policy.generation.max_new_tokens, max_length)
    return [policy.codec.prompt(prompt.content, limit, prompt.columns) for prompt in prompts]
