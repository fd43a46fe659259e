"""The building blocks of the config's schema."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Annotated, Any, Union

from pydantic import BaseModel, ConfigDict, Discriminator, GetPydanticSchema, Tag


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def one_of(registered: Mapping[str, str], kind_of: Callable[[Any], object], error: str) -> Any:
    """Return the type that accepts any registered class. `kind_of` says which one a value is meant to be."""

    def schema(_: object, handler: Any) -> Any:
        # The brackets tell a tag from a key in pydantic's error locations.
        members = tuple(Annotated[resolve_name(path), Tag(f"<{kind}>")] for kind, path in registered.items())
        chooser = Discriminator(
            lambda value: f"<{kind_of(value)}>", custom_error_type="kind", custom_error_message=error
        )
        return handler.generate_schema(Annotated[Union[members], chooser])  # noqa: UP007

    return Annotated[Any, GetPydanticSchema(schema)]
