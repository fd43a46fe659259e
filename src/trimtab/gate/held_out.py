"""The gate's rows: its share of the held-out ones, less any conversation that a contestant has been shaped by."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trimtab.data.content import Prompt
from trimtab.data.examples import Example, good_examples
from trimtab.data.leaks import telltales
from trimtab.data.roles import Roles
from trimtab.data.split import is_for_gate, prompt_id, split_key
from trimtab.data.token_tables import Prompts, parquet_rows
from trimtab.errors import InputError
from trimtab.evaluation.intervals import PROMPTS_FOR_A_LEAD
from trimtab.gate.candidate import Candidate
from trimtab.models.lineage import Origin, tuned_by
from trimtab.registry.versions import ARTIFACT_URI
from trimtab.store.artifacts import Artifact


class HeldOut(NamedTuple):
    prompts: list[Prompt]
    keys: list[int]  # of the prompts' conversations
    examples: list[Example]


def seen_by(run: Candidate, champion: Path | None, tags: Mapping[str, str]) -> set[int]:
    """Return the ids that the challenger, the champion and their ancestors have recorded."""
    origins = map(Origin.read, filter(None, [run.input(tuned_by(run.inputs)), champion]))
    seen = {id_ for origin in origins if origin for id_ in origin.trained_prompts}
    if uri := tags.get(ARTIFACT_URI + "tokenize"):
        with suppress(InputError):  # it may be in another store
            table = run.sources.artifact(Artifact.open(uri)) / "prompts.parquet"
            seen |= set(conversations_behind(seen, table, run.config.data.prompt_template))
    return seen


def conversations_behind(seen: set[int], table: Path, template: str) -> Iterator[int]:
    """A stored policy may have recorded a prompt from deep in a dialogue. Its run's table says how that began."""
    prompts = (json.loads(row["prompt"]) for row in parquet_rows(table) if not row["held_out"])
    return (split_key(prompt, template=template) for prompt in prompts if prompt_id(prompt) in seen)


def held_out(roles: Roles, prompts: Prompts, seen: set[int], limit: int, allow_seen: bool = False) -> HeldOut:
    """`limit` bounds the examples. With `allow_seen`, any rows will do if too few are held out."""
    spoilt = set() if allow_seen else _spoilt(roles, seen)
    role = roles.data.role_of_examples
    examples = good_examples(roles, role, lambda key, held: held and is_for_gate(key) and key not in spoilt, limit)
    if allow_seen and len({each.key for each in examples}) < PROMPTS_FOR_A_LEAD:
        examples = good_examples(roles, role, lambda *_: True, limit)
    if (
        not any(each.content for each in prompts.tuning)
        or sum(not each.prompt for each in examples) > len(examples) / 2
    ):
        return HeldOut([Prompt("", [])], [prompt_id("")], examples)  # an empty prompt holds nothing to memorise
    _, fresh = prompts.gate.divided(spoilt.__contains__)
    tables = [fresh]
    if allow_seen and len(fresh.conversations()) < PROMPTS_FOR_A_LEAD:
        tables += [prompts.tuning]
    keys = [key for table in tables for key in table.column("prompt_id")]
    return HeldOut([prompt for table in tables for prompt in table], keys, examples)


def _spoilt(roles: Roles, seen: set[int]) -> set[int]:
    """Return the held-out conversations that a model has seen in some form, by the rows of every role."""
    parts = [*map(roles.own, roles.data.roles), *roles.validation]
    held = ((each, roles.key(each)) for part in parts for each, is_held in roles.sided(part) if is_held)
    return {key for each, key in held if not seen.isdisjoint(telltales(each, key, roles.data.prompt_template))}
