"""Where a role's rows come from: files, or an MLflow experiment's traces. A role may have several sources."""

import re
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from trimtab.config.columns import COLUMN_NAMES
from trimtab.config.locations import DataSource, FunctionSource, Text
from trimtab.config.section import Section

if TYPE_CHECKING:
    ColumnRole = str
else:
    ColumnRole = Literal[tuple(COLUMN_NAMES)]

AssessmentName = Annotated[str, Field(pattern=r"^[^`'\"]+$")]  # it is quoted in MLflow's filters


class Source(Section):
    path: DataSource | None = Field(None, description="A file, folder, glob or hub data set.")
    traces: Text | None = Field(None, description="The name of an MLflow experiment, in place of `path`.")
    assessment: AssessmentName | None = Field(None, description="The name of the traces' thumbs.")
    expectation: AssessmentName | None = Field(None, description="The name of the traces' corrected answers.")
    weight: float = Field(1.0, gt=0, le=100, description="How often each of its rows is trained on, on average.")
    columns: dict[ColumnRole, Text | None] = Field({}, description="Its own columns' names, over `data.columns`.")
    transform: FunctionSource | None = Field(None, description="`f(row)` returns the row to use, or None to drop it.")
    name: str | None = Field(
        None, pattern=r"^[\w-]+$", max_length=100, description="Its name in metrics. Default: its file's."
    )

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        if bool(self.path) == bool(self.traces):
            raise ValueError("set either path or traces")
        if self.path and (self.assessment or self.expectation):
            raise ValueError("assessment and expectation belong to traces. For a file, name the column in `columns`")
        if self.assessment and self.expectation:
            raise ValueError("a source has thumbs or corrections. For both, list two sources")
        return self


def _named(entries: list[str | Source]) -> list[Source]:
    """The names are fixed here, since `--upload` changes the paths."""
    sources: dict[str, Source] = {}
    for number, source in enumerate(sources_in(entries), start=1):
        if source.name in sources:
            raise ValueError(f"two sources are called {source.name}. Give one another `name`")
        stem = source.traces or PurePosixPath(source.path or "").name.partition(".")[0]
        name = source.name or re.sub(r"[^\w-]+", "_", stem).strip("_")[:80] or "source"
        name = f"{name}_{number}" if name in sources else name
        sources[name] = source.model_copy(update={"name": name})
    return list(sources.values())


def _form(value: Any) -> str:
    return "<list>" if isinstance(value, list) else "<source>" if isinstance(value, dict | Source) else "<path>"


_Path = Annotated[DataSource, Tag("<path>")]
_Source = Annotated[Source, Tag("<source>")]
_Entries = list[Annotated[_Path | _Source, Discriminator(_form, custom_error_type="string_type")]]
_List = Annotated[_Entries, Field(min_length=1, max_length=1000), AfterValidator(_named), Tag("<list>")]
RoleSources = Annotated[_Path | _Source | _List, Discriminator(_form)]


def sources_in(given: RoleSources | None) -> list[Source]:
    entries = given if isinstance(given, list) else [given] if given else []
    return [Source(path=each) if isinstance(each, str) else each for each in entries]


def check_traces(role: str, source: Source) -> None:
    if role == "texts":
        raise ValueError("traces hold requests and answers, and no corpus. Use them for another role than texts")
    if role == "feedback" and not source.assessment:
        raise ValueError("feedback from traces needs the name of their thumbs: {traces: NAME, assessment: thumbs}")
    if role == "preferences" and not source.expectation:
        raise ValueError("a pair from a trace is its correction and its answer: {traces: NAME, expectation: NAME}")
