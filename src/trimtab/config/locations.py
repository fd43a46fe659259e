"""Config values that name something outside the config.

Validation makes their relative paths absolute. Through `dump`, they can turn into
digests of their content, which is how a stage's key follows the data and not the data's name.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, Field, PlainSerializer, SerializationInfo, ValidationInfo
from pydantic_core import PydanticSerializationError

from trimtab.config.suffixes import DATA_SUFFIXES, data_suffix
from trimtab.errors import InputError
from trimtab.redaction import with_login_encoded

Kind = Literal["data", "model", "code", "file"]

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w./-]*))?(?:(?::([\w.-]+))?:(\w+))?")


class HubId(NamedTuple):
    """owner/name[@revision], and for a data set [[:configuration]:split]."""

    name: str
    revision: str | None = None
    configuration: str | None = None
    split: str | None = None

    @classmethod
    def parse(cls, source: str) -> "HubId":
        return cls(*match.groups()) if (match := _HUB_ID.fullmatch(source)) else cls(source)


class _LoginRefused(InputError, ValueError):
    """As a ValueError, it gets the name of the config key from pydantic."""


def refuse_login(uri: str) -> None:
    """A location is stored and shown, so it must hold no secret. Nor may this message quote it."""
    if re.match(r"(?is)s3\w?://[^/]*[:@]|\w+://(?:[^/]*|[^/:]*:(?!\d+/).*)@", uri):
        raise _LoginRefused("a URI must hold no login. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead.")


def absolute(value: str, base: Path | None) -> str:
    refuse_login(value)
    if base is None or re.match(r"\w+:/", value):
        return value
    return str((base / Path(value).expanduser()).resolve())


def path_or_hub_id(value: str, base: Path | None) -> str:
    refuse_login(value)
    if base is None:
        return value
    if data_suffix(value) in DATA_SUFFIXES:
        target = absolute(value, base)
        # A link into a cache, such as the hub's or DVC's, leads to a name that does not tell the format.
        return target if data_suffix(target) in DATA_SUFFIXES else str(base / Path(value).expanduser())
    return value if _HUB_ID.fullmatch(value) and not (base / value).exists() else absolute(value, base)


def _function(value: str, base: Path | None) -> str:
    refuse_login(value)
    where, _, name = value.rpartition(":")
    if not where or not name.isidentifier():
        raise ValueError("write it as file.py:name or module:name")
    file = where if where.endswith(".py") else f"{where.replace('.', '/')}.py"
    is_file = file == where or (base is not None and (base / file).exists())
    return f"{absolute(file, base)}:{name}" if is_file else value


def _store(value: str, base: Path | None) -> str:
    refuse_login(value)
    if "://" in value and not re.match(r"s3://[^/@]+(/|$)", value):
        raise ValueError("use a folder or s3://bucket/prefix")
    return absolute(value, base).rstrip("/")


def tracking_uri(value: str, base: Path | None) -> str:
    if value.startswith("sqlite:///"):
        return "sqlite:///" + absolute(value.removeprefix("sqlite:///"), base)
    if value.startswith("databricks"):
        raise ValueError("Databricks' registry is not supported. Use an MLflow server: http://host:port")
    if "://" not in value:
        raise ValueError("use http://host:port, or sqlite:///mlflow.db")
    return with_login_encoded(value)


def public_url(url: str, schemes: tuple[str, ...] = ("http", "https")) -> str:
    """A config is stored and shown, so its URLs must hold no secret. Nor may these messages quote one."""
    if "@" in url or re.search(r"(?i)[?&][\w-]*(key|token|secret|password|auth|sig|signature|code)=", url):
        raise ValueError("it must hold no login or key. Put the key in the environment: see docs/scorers.md")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in schemes and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"\s", url):
        raise ValueError(f"write it as {schemes[0]}://host:port/path, or with {schemes[1]}")
    return url


def _resolved(resolve: Callable[[str, Path | None], str]) -> AfterValidator:
    def validate(value: str, info: ValidationInfo) -> str:
        return resolve(value, info.context)

    return AfterValidator(validate)


@dataclass
class _Dumping:
    replace: Callable[[Kind, str], str] | None
    for_key: bool
    error: BaseException | None = None  # what `replace` raised, of which pydantic keeps only the words

    def locate(self, kind: Kind, value: str) -> str:
        try:
            return self.replace(kind, value) if self.replace else value
        except BaseException as error:
            self.error = error
            raise


def _pinned(kind: Kind) -> PlainSerializer:
    def serialize(value: str, info: SerializationInfo) -> Any:
        return info.context.locate(kind, value) if info.context else value

    return PlainSerializer(serialize)


def dump(
    section: BaseModel, replace: Callable[[Kind, str], str] | None, *, for_key: bool = False, **options: Any
) -> dict[str, Any]:
    """As JSON, with each location replaced by what the function makes of it. A key omits scorers' time limits."""
    dumping = _Dumping(replace, for_key)
    try:
        return section.model_dump(mode="json", context=dumping, **options)
    except PydanticSerializationError as wrapper:
        raise dumping.error or wrapper from None  # the function's own error, with its exit status


Text = Annotated[str, Field(min_length=1)]
DataSource = Annotated[Text, _resolved(path_or_hub_id), _pinned("data")]
ModelSource = Annotated[Text, _resolved(path_or_hub_id), _pinned("model")]
FunctionSource = Annotated[Text, _resolved(_function), _pinned("code")]
FileSource = Annotated[Text, _resolved(absolute), _pinned("file")]
StoreLocation = Annotated[Text, _resolved(_store)]
TrackingLocation = Annotated[Text, _resolved(tracking_uri)]
Url = Annotated[Text, AfterValidator(public_url)]
