"""Prompts as the user wrote them: plain text, or chat messages."""

from typing import NamedTuple

Messages = list[dict[str, str]]
Content = str | Messages


class Prompt(NamedTuple):
    content: Content
    ids: list[int]


def fill_template(template: str, prompt: Content) -> Content:
    """Wrap a plain prompt. Other braces, in the template or the prompt, stay text."""
    return template.replace("{prompt}", prompt) if isinstance(prompt, str) else prompt


def as_text(prompt: Content, response: str) -> str:
    """A prompt and its response, for a reader that knows no chat template."""
    if isinstance(prompt, str):
        return prompt + response
    return "\n\n".join([*(turn["content"] for turn in prompt), response])
