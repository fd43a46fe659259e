"""Declare a setting once, on a plain dataclass. The config reads its help and bounds; the core does not."""

from dataclasses import MISSING, field
from typing import Any

REQUIRED: Any = MISSING


def setting(default: Any, description: str, **bounds: float) -> Any:
    return field(default=default, metadata={"description": description, **bounds})
