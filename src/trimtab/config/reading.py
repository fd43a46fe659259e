"""Read a config file, apply `--set`, and explain what is wrong with it."""

import difflib
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from trimtab.config.schema import Config
from trimtab.config.section import Section
from trimtab.errors import InputError

MAX_BYTES = 2**20
# Aliases can make a small file stand for a huge one, so these count each use of an alias in full.
MAX_VALUES = 100_000
MAX_CHARACTERS = 4 * MAX_BYTES
MAX_DEPTH = 100
FAULTS_SHOWN = 20


def read_config(path: Path, overrides: Iterable[str] = ()) -> Config:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. `trimtab init` writes a config to start from.") from error
    if len(text) > MAX_BYTES:
        raise InputError(f"{path} is larger than 1 MB, the limit for a config. Is it the right file?")
    values = parse_yaml(text, path)
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold keys and values, such as `name: my-run`.")
    # A section with all its keys commented out is an empty section, not a missing one.
    values = {key: {} if value is None and key in _SECTIONS else value for key, value in values.items()}
    for override in overrides:
        assign(values, *read_override(override))
    return checked(Config, values, path, base=path.resolve().parent)


def checked(kind: Any, values: Any, where: object, base: Path | None = None) -> Any:
    """Validate, with relative paths starting at `base`."""
    if isinstance(kind, type) and issubclass(kind, Section):
        kind.model_rebuild()  # else each adapter would build the schema for itself, and `model_dump` once more
    adapter: TypeAdapter[Any] = TypeAdapter(kind)
    try:
        return adapter.validate_python(values, context=base)
    except ValidationError as error:
        schema = cache(adapter.json_schema)  # it takes long to make, and only an unknown key needs it
        faults = [_explain(fault, schema) for fault in error.errors()[:FAULTS_SHOWN]]
        raise InputError("\n".join(f"{where}: {fault}" for fault in faults)) from None
    except (OSError, RuntimeError) as error:  # a name that is too long, a loop of links, or ~ with no such user
        raise InputError(f"{where}: one of its paths cannot be followed ({str(error)[:200]}). Mend it.") from error


_SECTIONS = ("data", "sft", "reward", "normalize", "cache", "generation", "policy", "monitor", "evaluate")


class _TooLarge(Exception):
    """Its message finishes the sentence "The config ..."."""


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and a document that is too large. That is found as it is parsed, before it is built."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self.values = self.characters = self.depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        self.depth += 1
        self._count(getattr(self.peek_event(), "value", ""), self.depth)
        node = super().compose_node(parent, index)
        if is_alias:
            self._count_again(node, self.depth)
        self.depth -= 1
        return node

    def _count_again(self, node: Any, depth: int) -> None:
        is_scalar = isinstance(node, yaml.ScalarNode)
        if not is_scalar and node.end_mark is None:
            raise _TooLarge("has an alias inside the value that it stands for")
        self._count(node.value if is_scalar else "", depth)
        for entry in () if is_scalar else node.value:
            for child in entry if isinstance(entry, tuple) else (entry,):
                self._count_again(child, depth + 1)

    def _count(self, text: str, depth: int) -> None:
        self.values, self.characters = self.values + 1, self.characters + len(text)
        if self.values > MAX_VALUES:
            raise _TooLarge(f"holds more than {MAX_VALUES:,} values, the limit for a config")
        if self.characters > MAX_CHARACTERS:
            raise _TooLarge(f"stands for more than {MAX_CHARACTERS:,} characters, the limit for a config")
        if depth > MAX_DEPTH:
            raise _TooLarge(f"is nested too deeply: the limit for a config is {MAX_DEPTH} levels")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name[:80]} is set twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.rpartition(":")[2]
        if kind in ("int", "float") and isinstance(node, yaml.ScalarNode):
            if len(node.value) > 100:
                raise _TooLarge(f"has a number of more than 100 digits, the limit, on line {node.start_mark.line + 1}")
            if re.fullmatch(r"[-+]?0\d+|.*:.*", node.value):  # YAML 1.1 reads 010 as 8, and 1:30 as 90
                return node.value
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):
            raise yaml.MarkedYAMLError(problem=f"this is no valid {kind}", problem_mark=node.start_mark) from None


def parse_yaml(text: str | bytes, where: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except _TooLarge as error:
        raise InputError(f"{where} {error}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{where}, line {line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{where} is not valid YAML in UTF-8: {error}") from None


def read_override(override: str) -> tuple[str, Any]:
    path, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"--set {override}: write it as key=value, such as policy.steps=10.")
    return path.strip(), parse_yaml(text, f"--set {path}")


def assign(values: dict[str, Any], path: str, value: Any) -> None:
    """Set the key at a dotted path."""
    *sections, key = path.split(".")
    if len(sections) > MAX_DEPTH:
        raise InputError(f"--set {path[:80]}: the limit for a config is {MAX_DEPTH} levels.")
    for section in sections:
        inner = values.get(section) or {}
        if not isinstance(inner, dict):
            raise InputError(f"--set {path}: {section} has no keys inside it. Set it as a whole.")
        values[section] = dict(inner)  # a copy, since an alias may share it
        values = values[section]
    values[key] = value


def _explain(fault: ErrorDetails, schema: Callable[[], dict[str, Any]]) -> str:
    place = [str(part) for part in fault["loc"] if str(part)[:1] not in "<["]
    key, message = ".".join(place), fault["msg"].removeprefix("Value error, ")
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{key} is not a known key. {_advice(schema(), fault['loc'][:-1], str(fault['loc'][-1])[:100])}"
    if fault["type"].startswith("missing"):
        return f"{key} is required. Add it."
    if fault["type"] == "string_type":
        message += ". Put it in quotes"
    shown = fault["type"] != "value_error" and isinstance(fault["input"], int | float | None)
    return f"{key}{' is ' + str(fault['input']) if shown else ''}{': ' if key else ''}{message}"


def _advice(schema: dict[str, Any], place: tuple[str | int, ...], given: str) -> str:
    """Suggest a key only for a slip of the pen. One that only looks alike, as top_k does top_p, means another thing."""
    known = _keys_at(schema, place)
    homes = [name for name in _keys_at(schema, ()) if given in _keys_at(schema, (name,))]
    if homes and len(place) <= 1 + (place[:1] == ("policy",)):  # the method's tag follows `policy`
        where = [f"another {name}.method" if place[:1] == (name,) else name for name in homes]
        return f"It is a key of {' and of '.join(where)}. The keys here are {', '.join(known)}."
    nearest = difflib.get_close_matches(given.lower(), [key for key in known if _is_misspelt(given, key)], 1, 0)
    return f"Did you mean {nearest[0]}?" if nearest else f"The keys here are {', '.join(known)}."


def _is_misspelt(given: str, key: str) -> bool:
    def likeness(one: str, other: str) -> float:
        return difflib.SequenceMatcher(None, one, other).ratio()

    words, wanted = re.split(r"[-_ ]", given.lower()), key.split("_")
    if len(words) != len(wanted):
        return likeness("".join(words), "".join(wanted)) >= 0.9
    return all(
        likeness(*pair) >= 0.75 or sorted(pair[0]) == sorted(pair[1]) for pair in zip(words, wanted, strict=True)
    )


def _keys_at(schema: dict[str, Any], place: tuple[str | int, ...]) -> list[str]:
    def choices(node: dict[str, Any]) -> list[dict[str, Any]]:
        if "$ref" in node:
            return choices(schema["$defs"][node["$ref"].split("/")[-1]])
        return [leaf for option in node.get("anyOf", node.get("oneOf", [])) for leaf in choices(option)] or [node]

    def children(node: dict[str, Any], part: str) -> list[Any]:
        keys = node.get("properties", {})
        if part.startswith("<"):  # the tag of a scorer, a method or a form of source
            tag = part[1:-1]
            is_named = tag in keys or keys.get("method", {}).get("const") == tag
            return [node] if is_named or tag in ("source", "list") else []
        return (
            [keys[part]]
            if part in keys
            else [node.get("items"), *node.get("patternProperties", {}).values(), node.get("additionalProperties")]
        )

    nodes = choices(schema)
    for part in map(str, place):
        nodes = [leaf for node in nodes for child in children(node, part) if child for leaf in choices(child)]
    return [key for node in nodes for key in node.get("properties", {})]
