"""Prompts and responses as the user wrote them: plain text, or chat messages."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

# A message has `role` and `content`, and maybe `tool_calls` or `reasoning_content`. The first one holds any `tools`.
Message = dict[str, Any]
Messages = list[Message]
Content = str | Messages
Response = str | Message  # a message where it has more than text

THINK, END_THINK = "<think>", "</think>"
PROBE: Messages = [{"role": "user", "content": "Question"}]  # rendered to find out how a chat template behaves


@dataclass(frozen=True)
class Prompt:
    content: Content
    ids: list[int]
    columns: dict[str, Any] = field(default_factory=dict, repr=False)  # the other cells of its row, for scorers


def fill_template(template: str, prompt: Content) -> Content:
    """Wrap a plain prompt in the template. Other braces, in the template or the prompt, stay text."""
    return template.replace("{prompt}", prompt) if isinstance(prompt, str) else prompt


def as_text(prompt: Content, response: str) -> str:
    """Join a prompt and its response, for a model that has no chat template."""
    if isinstance(prompt, str):
        return prompt + response
    return "\n\n".join([*(turn["content"] for turn in prompt), response])


def set_apart(prompt: Content, answer: str) -> str:
    """Return a chat model's answer as it follows a plain prompt in one text. Its first word has no space before it."""
    return f"\n\n{answer}" if prompt and isinstance(prompt, str) and answer[:1].strip() else answer


def as_message(response: Response) -> Message:
    return {"role": "assistant", "content": response} if isinstance(response, str) else response


def prefill_of(prompt: Content) -> str | None:
    """Return the start of the answer, if the prompt closes with an assistant turn for the model to continue."""
    if isinstance(prompt, str) or len(prompt) < 2 or prompt[-1]["role"] != "assistant" or "tool_calls" in prompt[-1]:
        return None
    return prompt[-1]["content"]


def without_reasoning(response: str) -> str:
    """Return the answer that follows a model's reasoning. Reasoning that was cut off has no answer."""
    _, closed, answer = response.rpartition(END_THINK)
    if closed:
        return answer.lstrip("\n")
    return "" if response.lstrip().startswith(THINK) else response


def shared_length(sequences: Sequence[Sequence[Any]]) -> int:
    """How many first items all the sequences have in common."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: all(item == column[0] for item in column), columns))
