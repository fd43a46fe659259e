"""What the plan needs to know about a config's models and data.

Measuring them takes torch and a pass over the data. So the store keeps the result, for a night with nothing new.
"""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from trimtab import __version__
from trimtab.config.locations import dump
from trimtab.config.schema import Config
from trimtab.data.sources import Sources
from trimtab.imports import importing
from trimtab.store.hashing import digest
from trimtab.versions import from_json, to_json


@dataclass(frozen=True)
class DataFacts:
    """One role's data. All but the first two numbers are from a sample of its rows."""

    rows: int
    prompts: int  # distinct ones; a row with no prompt counts as one
    prompt_tokens: int  # the longest but for outliers
    row_tokens: int  # the same, with the response
    response_tokens: int  # enough for 95 in 100, or 0 if there are no responses
    continuations: int  # plain-text rows whose response goes on with the prompt's sentence
    answers: int  # the other plain-text rows that have a response


@dataclass(frozen=True)
class Facts:
    parameters: int
    backbone_parameters: int  # of the reward model
    context: int
    has_chat_template: bool
    data: dict[str, DataFacts] = field(default_factory=dict)  # by role

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return replace(cls(**record), data={role: DataFacts(**each) for role, each in record["data"].items()})

    @property
    def source_of_prompts(self) -> DataFacts | None:
        """The data that the run's prompts come from, in the order of `Preparation.prompts`."""
        roles = ("prompts", "preferences", "feedback", "texts", "demonstrations")
        return next((self.data[role] for role in roles if role in self.data), None)

    @property
    def prompt_tokens(self) -> int:
        return self.source_of_prompts.prompt_tokens if self.source_of_prompts else 1


def facts_of(config: Config, sources: Sources) -> Facts:
    """Return the facts from the store or, if it does not have them, measure them."""
    if not (store := sources.store):
        return _measured(config, sources)
    inputs = dump(config, sources.digest, include={"model": True, "data": True, "reward": {"model"}})
    uri = f"{store.root}/facts/{digest([__version__, inputs, config.trains_reward])[:32]}.json"
    if stored := store.storage.read(uri):
        return Facts.from_record(from_json(stored, uri))
    facts = _measured(config, sources)
    store.storage.write(uri, to_json(asdict(facts)))
    return facts


def _measured(config: Config, sources: Sources) -> Facts:
    with importing():
        from trimtab.preflight.measuring import measure  # imports torch

    return measure(config, sources)
