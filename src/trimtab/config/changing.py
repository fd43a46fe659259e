"""Read and change a checked config by dotted paths, such as `policy.steps`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from trimtab.errors import InputError

T = TypeVar("T")


def value_at(section: object, path: str) -> Any:
    return attrgetter(path)(section)


def with_settings(section: T, settings: Mapping[str, object]) -> T:
    """Return a copy of a config, or of a section of it, with these values."""
    changes: dict[str, Any] = {path: value for path, value in settings.items() if "." not in path}
    below: dict[str, dict[str, object]] = defaultdict(dict)
    for path in settings.keys() - changes.keys():
        name, _, rest = path.partition(".")
        below[name][rest] = settings[path]
    for name, inner in below.items():
        try:
            changes[name] = with_settings(section[name] if isinstance(section, dict) else getattr(section, name), inner)
        except ValueError as error:
            tried = ", ".join(f"{key}: {value}" for key, value in sorted(inner.items()))
            raise InputError(f"{name}: {error}. The plan chose {tried}. Set the keys that conflict.") from None
    if isinstance(section, dict):
        return cast(T, section | changes)
    return (
        section.model_copy(update=changes) if isinstance(section, BaseModel) else replace(cast(Any, section), **changes)
    )
