"""Declare a setting once, on a plain dataclass. The config reads its help and bounds; the core does not."""

from dataclasses import field
from typing import TYPE_CHECKING, Annotated, Any, Optional, TypeVar

# How pydantic checks such a dataclass, when it does.
STRICT = {"extra": "forbid", "allow_inf_nan": False}
PLANNED: dict[str, Any] = {"planned": True}  # marks such a setting in the JSON Schema

# A planned setting is None until the plan fills it in, which happens before anything uses it.
if TYPE_CHECKING:
    T = TypeVar("T")
    Planned = Annotated[T, "filled in by the plan"]
else:
    Planned = Optional


def setting(default: Any, description: str, **bounds: float) -> Any:
    return field(default=default, metadata={"description": description, **bounds})


def planned(description: str, **bounds: float) -> Any:
    """Declare a setting whose default depends on the model or the data."""
    return field(default=None, metadata={"description": description, "json_schema_extra": PLANNED, **bounds})
