"""The README of an exported model: its lineage, its data and the gate's verdict. It holds no path and no row."""

import re
import textwrap
import time
from collections.abc import Sequence

import yaml

from trimtab.registry.client import Registry
from trimtab.registry.versions import Version, ancestry, number_of, state_of
from trimtab.tracking.run import datasets_of


def model_card(registry: Registry, version: Version, cautions: Sequence[str]) -> str:
    line, base = ancestry(version.number, registry.versions()), version.tags.get("trimtab.base_model", "")
    is_on_hub = bool(re.fullmatch(r"[\w.-]+(/[\w.-]+)?(@.*)?", base))
    header = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["trimtab"]}
    header |= {"base_model": base.partition("@")[0]} if is_on_hub else {}
    state = state_of(version, number_of(registry.champion()))
    verdicts = [each for each in version.verdicts if each.passed] or version.verdicts
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {version.model}, version {version.number}",
        f"When it was exported, its state in the registry was `{state}`. Its digest is `{version.digest}`.",
        *(["## How to call it", _quoted(cautions)] if cautions else []),
        "## Lineage",
        "Each version went on from the one below it, and the last from this model:",
        _quoted([base if is_on_hub or base.startswith("models:/") else base.rpartition("/")[2]]),
        _table(("Version", "Registered (UTC)", "Method", "MLflow run"), [_step(each) for each in line]),
        "## Data",
        _table(("Source", "SHA-256"), sorted(datasets_of(registry.uri, version.run_id).items())),
        "## Verdict",
        _quoted(verdicts[-1].reasons if verdicts else ["The gate has not judged it."]),
    ]
    return "\n\n".join(parts) + "\n"


def _step(version: Version) -> tuple[object, ...]:
    date = time.strftime("%Y-%m-%d %H:%M", time.gmtime(version.created))
    return version.number, date, version.tags.get("trimtab.method", ""), version.run_id


def _table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (titles, ["---"] * len(titles), *rows))


def _quoted(texts: Sequence[str]) -> str:
    """An indented block, in which no text can be taken for Markdown or HTML."""
    return "\n".join(textwrap.fill(text, 110, initial_indent="    ", subsequent_indent="    ") for text in texts)
