"""Declare a setting once, on a plain dataclass. The config reads its help and bounds; the core does not."""

from dataclasses import field
from typing import Any

# How pydantic checks such a dataclass, when it does.
STRICT = {"extra": "forbid", "allow_inf_nan": False}


def setting(default: Any, description: str, **bounds: float) -> Any:
    return field(default=default, metadata={"description": description, **bounds})
