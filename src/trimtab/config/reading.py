"""Read a config file, apply `--set`, and explain what is wrong with it."""

import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from trimtab.config.schema import Config
from trimtab.errors import InputError

MAX_BYTES = 2**20
MAX_VALUES = 100_000  # aliases can make a small file stand for a huge one


def read_config(path: Path, overrides: Iterable[str] = ()) -> Config:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than 1 MB, the limit for a config. Is it the right file?")
        values = parse_yaml(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. `trimtab init` writes a config to start from.") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold keys and values, such as `name: my-run`.")
    # A section with all its keys commented out is an empty section, not a missing one.
    values = {key: {} if value is None and key in _SECTIONS else value for key, value in values.items()}
    for override in overrides:
        assign(values, *read_override(override))
    return checked(Config, values, path, base=path.resolve().parent)


def checked(kind: Any, values: Any, where: object, base: Path | None = None) -> Any:
    """Validate, with relative paths starting at `base`."""
    adapter: TypeAdapter[Any] = TypeAdapter(kind)
    try:
        return adapter.validate_python(values, context=base)
    except ValidationError as error:
        faults = [_explain(fault, adapter.json_schema()) for fault in error.errors()]
        raise InputError("\n".join(f"{where}: {fault}" for fault in faults)) from None


_SECTIONS = ("data", "sft", "reward", "normalize", "cache", "generation", "policy", "monitor", "evaluate")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name} is set twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, where: object) -> Any:
    try:
        values = yaml.load(text, _Loader)
        if any(count > MAX_VALUES for count, _ in enumerate(_walk(values))):
            raise InputError(f"{where} holds more than {MAX_VALUES:,} values, the limit for a config.")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{where}, line {line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where} is not valid YAML in UTF-8: {error}") from None
    except RecursionError:
        raise InputError(f"{where} is nested too deeply to be a config.") from None
    return values


def _walk(value: Any) -> Iterator[Any]:
    yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _walk(child)


def read_override(override: str) -> tuple[str, Any]:
    path, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"--set {override}: write it as key=value, such as policy.steps=10.")
    return path.strip(), parse_yaml(text, f"--set {path}")


def assign(values: dict[str, Any], path: str, value: Any) -> None:
    """Set the key at a dotted path."""
    *sections, key = path.split(".")
    for section in sections:
        inner = values.get(section) or {}
        if not isinstance(inner, dict):
            raise InputError(f"--set {path}: {section} has no keys inside it. Set it as a whole.")
        values[section] = dict(inner)  # a copy, since an alias may share it
        values = values[section]
    values[key] = value


def _explain(fault: ErrorDetails, schema: dict[str, Any]) -> str:
    place = [str(part) for part in fault["loc"] if str(part)[:1] not in "<["]
    key, message = ".".join(place), fault["msg"].removeprefix("Value error, ")
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        known = _keys_at(schema, fault["loc"][:-1])
        nearest = difflib.get_close_matches(place[-1].lower(), known, n=1)
        advice = f"Did you mean {nearest[0]}?" if nearest else f"The keys here are {', '.join(known)}."
        return f"{key} is not a known key. {advice}"
    if fault["type"].startswith("missing"):
        return f"{key} is required. Add it."
    if fault["type"] == "string_type":
        message += ". Put it in quotes"
    shown = fault["type"] != "value_error" and isinstance(fault["input"], int | float | None)
    return f"{key}{' is ' + str(fault['input']) if shown else ''}{': ' if key else ''}{message}"


def _keys_at(schema: dict[str, Any], place: tuple[str | int, ...]) -> list[str]:
    def choices(node: dict[str, Any]) -> list[dict[str, Any]]:
        if "$ref" in node:
            return choices(schema["$defs"][node["$ref"].split("/")[-1]])
        return [leaf for option in node.get("anyOf", node.get("oneOf", [])) for leaf in choices(option)] or [node]

    def children(node: dict[str, Any], part: str) -> list[Any]:
        keys = node.get("properties", {})
        if part.startswith("<"):  # the tag of a scorer or a method
            return [node] if part[1:-1] in keys or keys.get("method", {}).get("const") == part[1:-1] else []
        return (
            [keys[part]]
            if part in keys
            else [node.get("items"), *node.get("patternProperties", {}).values(), node.get("additionalProperties")]
        )

    nodes = choices(schema)
    for part in map(str, place):
        nodes = [leaf for node in nodes for child in children(node, part) if child for leaf in choices(child)]
    return [key for node in nodes for key in node.get("properties", {})]
