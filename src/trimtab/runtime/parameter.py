"""The config as a pipeline parameter, and a single run's overrides of it."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trimtab.config.reading import assign, checked, parse_yaml
from trimtab.config.schema import Config
from trimtab.errors import InputError
from trimtab.stages.catalog import stages_of

FIXED = ("platform", "store", "tracking_uri", "name")
FORCE = "force"


def as_parameter(values: dict[str, Any]) -> str:
    """JSON in which nothing looks like a placeholder to KFP, Argo or Kubernetes: `{{x}}`, `[[x]]`, `$(X)`."""

    def escaped(string: re.Match[str]) -> str:
        return re.sub(r"[{}\[\]$]", lambda mark: f"\\u{ord(mark[0]):04x}", string[0])

    text = re.sub(r'"(?:[^"\\]|\\.)*"', escaped, json.dumps(values))
    return re.sub(r"([{}\[\]])(?=\1)", r"\1 ", text)


def from_parameter(text: str) -> Config:
    """JSON, or the YAML of a config file. Relative paths start at the working folder."""
    return checked(Config, _mapping(text, "the config parameter"), "the config parameter", Path.cwd())


def overridden(config: Config, overrides: str) -> Config:
    """`overrides` maps dotted keys to values, such as {"policy.steps": 10}. Its key `force` lists stages to redo."""
    if not overrides.strip():
        return config
    check_forced(config, forced(overrides))
    values, changes = config.written(), _mapping(overrides, "overrides")
    changes.pop(FORCE, None)
    for path, value in changes.items():
        if (section := str(path).partition(".")[0]) in FIXED:
            raise InputError(f"overrides: {section} is fixed in a compiled pipeline. Compile it again.")
        assign(values, str(path), value)
    changed = checked(Config, values, "overrides", Path.cwd())
    if different := stages_of(config).keys() ^ stages_of(changed).keys():
        raise InputError(
            f"overrides: they would add or remove {' and '.join(sorted(different))}. Compile that config instead."
        )
    return changed


def forced(overrides: str) -> list[str]:
    """Return the stages that the overrides ask to make again."""
    stages = _mapping(overrides, "overrides").get(FORCE, []) if overrides.strip() else []
    return list(map(str, stages if isinstance(stages, list) else [stages]))


def check_forced(config: Config, force: Iterable[str], until: str = "") -> None:
    stages = stages_of(config, until)
    for name in force:
        if name not in stages:
            raise InputError(f"--force {name}: this run's stages are {', '.join(stages)}.")


def _mapping(text: str, where: str) -> dict[str, Any]:
    try:
        values = json.loads(text)  # YAML would misread its 1e-05, and its escaped emoji
    except ValueError:
        values = parse_yaml(text, where)
    if not isinstance(values, dict):
        raise InputError(f'{where} must map keys to values, as in {{"policy.steps": 10}}.')
    return values
