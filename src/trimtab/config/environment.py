"""The `environment` section: the tools and the world that an agent acts in."""

from typing import Annotated, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from trimtab.config.locations import FileSource, FunctionSource, Text, Url, public_url
from trimtab.config.section import Section

SocketUrl = Annotated[Text, AfterValidator(lambda url: public_url(url, ("ws", "wss", "http", "https")))]


class McpServer(Section):
    mcp: Url


Tool = Annotated[
    Annotated[FunctionSource, Tag("<function>")] | Annotated[McpServer, Tag("<mcp>")],
    Discriminator(lambda tool: "<function>" if isinstance(tool, str) else "<mcp>"),
]


class EnvironmentSettings(Section):
    tools: tuple[Tool, ...] = Field((), description="Functions, as `file.py:name`, and MCP servers, as `{mcp: URL}`.")
    factory: FunctionSource | None = Field(
        None, description="TRL's `environment_factory`: a class, a function that makes an instance, or a dict of them."
    )
    openenv: SocketUrl | None = Field(None, description="The URL of an OpenEnv server.")
    user: FunctionSource | None = Field(
        None, description="`reply(messages, **columns)` returns the next user turn, or None to end."
    )
    files: tuple[FileSource, ...] = Field((), description="Other files that this code reads.")
    max_turns: int = Field(8, ge=1, le=10_000, description="Turns of the model in one conversation.")
    timeout: float = Field(30.0, gt=0, le=1e6, description="Seconds for one call.")
    max_result: int = Field(4000, ge=64, le=10**6, description="Characters of a result. A longer one loses its middle.")
    concurrency: int = Field(128, ge=1, le=4096, description="Conversations at once. Each has a process.")

    @property
    def may_reward(self) -> bool:
        return bool(self.factory or self.openenv)

    @model_validator(mode="after")
    def _has_a_part(self) -> Self:
        if not (self.tools or self.factory or self.openenv or self.user):
            raise ValueError("set tools, factory, openenv or user")
        return self
