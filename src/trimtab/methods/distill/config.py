"""The setting that names the teacher. It is kept apart so that the method itself runs without pydantic."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Tag

from trimtab.config.locations import ModelSource
from trimtab.methods.distill import DistillSettings
from trimtab.methods.teacher_server import TeacherServer


def _as_server(value: Any) -> Any:
    return {"llm": value} if isinstance(value, str) and value.startswith(("http://", "https://")) else value


TeacherSpec = Annotated[
    Annotated[ModelSource, Tag("<model>")] | Annotated[TeacherServer, Tag("<llm>")],
    Discriminator(lambda value: "<model>" if isinstance(value, str) else "<llm>"),
    BeforeValidator(_as_server),
]


@dataclass(frozen=True, kw_only=True)
class DistillConfig(DistillSettings):
    teacher: TeacherSpec = field(
        metadata={"description": "A model with the same tokenizer, or a vLLM server: `{llm: URL, model: NAME}`."}
    )

    def named_teacher(self) -> str | TeacherServer:
        return self.teacher
