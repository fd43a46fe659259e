"""The `data` section: where the rows are, and how they become text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self, cast

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, PlainSerializer, ValidationInfo, model_validator

from trimtab.config.locations import DataSource, Text, path_or_hub_id
from trimtab.config.section import Section
from trimtab.config.setting import PLANNED, Planned
from trimtab.config.sources import ColumnRole, RoleSources, Source, check_traces, sources_in

ROLES = ("prompts", "preferences", "feedback", "texts", "demonstrations")
MAX_TEMPLATE_BYTES = 2**20


def _has_prompt(template: str) -> str:
    if "{prompt}" not in template:
        raise ValueError('it must hold {prompt}, as in "{prompt}\\n\\nTL;DR:"')
    return template


Template = Annotated[str, AfterValidator(_has_prompt)]


def is_template_text(value: str) -> bool:
    return "{{" in value or "{%" in value


def _chat_template(value: str, info: ValidationInfo) -> str:
    """A file is read at once, so that the config carries its text to every pod and into every key."""
    location = value if is_template_text(value) else path_or_hub_id(value, info.context)
    if location.endswith((".jinja", ".jinja2", ".j2")) or (not is_template_text(location) and Path(location).is_file()):
        if Path(location).is_file() and Path(location).stat().st_size > MAX_TEMPLATE_BYTES:
            raise ValueError(f"{value} is larger than 1 MB, the limit for a chat template")
        if not Path(location).is_file() or not is_template_text(text := Path(location).read_text("utf-8-sig")):
            raise ValueError(f"{value} is not a local file with a Jinja template")
        return text
    return location


ChatTemplate = Annotated[
    Text,
    AfterValidator(_chat_template),
    PlainSerializer(lambda v, info: info.context.locate("model", v) if info.context and not is_template_text(v) else v),
]


class WinnerValues(Section):
    first: list[int | str] = Field(description="The values that say that the first response won.")
    second: list[int | str] = Field(description="The values that say that the second won.")
    tie: list[int | str] = Field([], description="The values that say that neither did.")


class Validation(Section):
    source: DataSource | None = Field(None, description="What `validation: FILE` sets, for any role that it fits.")
    prompts: RoleSources | None = Field(None, description="Prompts to test on.")
    preferences: RoleSources | None = Field(None, description="Comparisons to test on.")
    feedback: RoleSources | None = Field(None, description="Feedback to test on.")
    texts: RoleSources | None = Field(None, description="Texts to test on.")
    demonstrations: RoleSources | None = Field(None, description="Demonstrations to test on.")

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if bool(self.source) == any(source for role, source in self if role != "source"):
            raise ValueError("name one file, or a file for each role: {prompts: test.jsonl}")
        return self


ValidationSources = Annotated[
    Validation,
    BeforeValidator(lambda v: {"source": v} if isinstance(v, str) else v, json_schema_input_type=Validation | str),
]


class Data(Section):
    demonstrations: RoleSources | None = Field(None, description="Dialogues or completions for the `sft` stage.")
    feedback: RoleSources | None = Field(None, description="Responses that are each marked good or bad.")
    preferences: RoleSources | None = Field(
        None, description="Comparisons, for a reward model or for the policy itself."
    )
    validation: ValidationSources | None = Field(None, description="Your own test split. Default: split off.")
    prompts: RoleSources | None = Field(
        None, description="Other columns reach the scorers. Default: the other data's prompts, else one empty prompt."
    )
    texts: RoleSources | None = Field(None, description="A corpus, for methods that learn from cached rewards.")
    prompt_template: Template = Field("{prompt}", description="Wraps every plain-text prompt, in every stage.")
    chat_template: ChatTemplate | None = Field(None, description="A Jinja file, or a model to take it from.")
    chat_template_args: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], JsonValue] = Field(
        {}, description="Variables for the chat template: `{enable_thinking: false}`."
    )
    as_chat: bool | Literal["template"] | None = Field(
        None,
        description="With `template`, the model reads a plain prompt as a user's turn. With `true`, scorers do too.",
        json_schema_extra=PLANNED,
    )
    prefill: bool | None = Field(
        None, description="Continue a prompt's closing assistant turn, or remove it. Default: by how it ends."
    )
    columns: dict[ColumnRole, Text | None] = Field({}, description="Your columns' names, by role. `null` for none.")
    winner_values: WinnerValues | None = Field(
        None, description="What the winner column's values mean: `{first: [0], second: [1]}`."
    )
    max_length: Planned[int] = Field(
        cast(int, None), ge=4, description="Tokens of prompt and response in a row.", json_schema_extra=PLANNED
    )
    validation_share: Planned[float] = Field(
        cast(float, None), gt=0, lt=1, description="The share of prompts that is held out.", json_schema_extra=PLANNED
    )
    replay: float = Field(0.5, ge=0, le=1000, description="With `start: champion`, old rows for each new one.")
    max_dropped_share: float = Field(0.5, ge=0, le=1, description="Dropping more of the rows is an error.")
    clean_spacing: bool = Field(False, description="Undo pre-tokenised spacing in `texts`: `did n't ,`.")
    opening_words: int = Field(3, ge=1, description="The words of a text that serve as its prompt.")

    @property
    def roles(self) -> list[str]:
        """The roles that have data. The first of them gives the run its prompts."""
        return [role for role in ROLES if getattr(self, role)]

    def sources_of(self, role: str) -> list[Source]:
        return sources_in(getattr(self, role))

    def traced(self) -> Iterator[tuple[str, Source]]:
        """Yield each source of traces, with its role."""
        for role in ROLES:
            every = self.sources_of(role) + sources_in(getattr(self.validation, role, None))
            yield from ((role, source) for source in every if source.traces)

    @property
    def role_of_examples(self) -> str | None:
        """The role that says what a good response is. A later stage's data overrules an earlier one's."""
        return next((role for role in ("preferences", "feedback", "demonstrations") if getattr(self, role)), None)

    @property
    def role_of_prompts(self) -> str | None:
        return next(iter(self.roles), None)

    @model_validator(mode="after")
    def _traces_fit_their_roles(self) -> Self:
        for role, source in self.traced():
            check_traces(role, source)
        return self
