"""Prompts and responses: plain text, or chat messages. Every layout is read into the same messages.

role, content       always there, as text
reasoning_content   what the assistant thought first
tool_calls          [{"type": "function", "function": {"name": ..., "arguments": {...}}}], each maybe with an `id`
tool_call_id, name  which call a tool's turn answers, and who speaks
weight              0 for an answer that is context only, and else absent
tools               the row's tools, in its first message
steps               in a response's last message, its earlier turns: calls, their results and so on

Any other field is one that the chat template names.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

Message = dict[str, Any]
Messages = list[Message]
Schema = dict[str, Any]  # in JSON, as of a tool
Content = str | Messages
Response = str | Message  # a message where it has more than text

THINK, END_THINK = "<think>", "</think>"
CUT = "\n[... cut ...]\n"
PROBE: Messages = [{"role": "user", "content": "Question"}]  # rendered to find out how a chat template behaves
FIELDS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name", "weight", "tools", "steps"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
# A message keeps these roles as they were written, since the ids of prompts that stored models hold were made of them.
OTHER_ROLES = {
    **dict.fromkeys(("model", "bot", "ai", "chatgpt", "bard", "bing", "tool_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "tool_response", "tool_result", "ipython"), "tool"),
    "prompter": "user",
}


@dataclass(frozen=True)
class Prompt:
    content: Content
    ids: list[int]
    columns: dict[str, Any] = field(default_factory=dict, repr=False)  # the other cells of its row, for scorers
    source: str = field(default="", repr=False)  # the name of its source, if its role has several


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


def as_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(name: str, arguments: dict[str, Any]) -> Message:
    """Return a turn to probe a template with. Mistral's insists on an id of nine characters."""
    return as_message("") | {"tool_calls": [as_call(name, arguments) | {"id": "123456789"}]}


def as_response(turns: Messages) -> Response:
    *steps, last = turns
    if steps:
        return last | {"steps": steps}
    return last if last.keys() - {"role", "content"} else last["content"]


def turns_of(response: Response) -> Messages:
    last = dict(as_message(response))
    return [*last.pop("steps", ()), last]


def last_turn(prompt: Content, response: Response) -> tuple[Content, Response]:
    """Move a response's earlier turns to its prompt."""
    *steps, last = turns_of(response)
    return prompt if isinstance(prompt, str) else prompt + steps, as_response([last])


def is_empty(response: Response) -> bool:
    return not any(t["content"].strip() or t.keys() & {"tool_calls", "reasoning_content"} for t in turns_of(response))


def role_of(turn: Message) -> str:
    return OTHER_ROLES.get(turn["role"]) or turn["role"]


def standard(messages: Messages) -> Messages:
    """Return messages with the roles that templates know. ms-swift's `tool_call` turns join the answer before them."""
    turns: Messages = []
    for message in messages:
        turn = message | {"role": role_of(message)}
        if message["role"] == "tool_call":
            before = turns.pop() if turns and turns[-1]["role"] == "assistant" else as_message("")
            turn |= before | {"tool_calls": before.get("tool_calls", []) + turn.get("tool_calls", [])}
        turns.append(turn)
    return turns


def is_learned(turn: Message) -> bool:
    return role_of(turn) == "assistant" and turn.get("weight") != 0


def as_context(prompt: Content) -> Content:
    """Return a prompt none of whose answers is learned."""
    return (
        prompt if isinstance(prompt, str) else [each | {"weight": 0} if is_learned(each) else each for each in prompt]
    )


def prefill_of(prompt: Content) -> str | None:
    """Return the start of the answer, if the prompt closes with an assistant turn for the model to continue."""
    if isinstance(prompt, str) or len(prompt) < 2 or role_of(prompt[-1]) != "assistant" or "tool_calls" in prompt[-1]:
        return None
    return prompt[-1]["content"]


def thought(text: str) -> str:
    """Return the reasoning that a text holds before its `</think>`."""
    return text.rpartition(END_THINK)[0].strip().removeprefix(THINK).strip()


def reasoning_of(message: Message) -> str:
    return message.get("reasoning_content", "").strip() or thought(message["content"])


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


def clipped(text: str, limit: int) -> str:
    """Cut the middle out of a long text, to leave `limit` characters. Its end often holds a result or an error."""
    kept = (limit - len(CUT)) // 2
    return text if len(text) <= limit else text[:kept] + CUT + text[-kept:]
