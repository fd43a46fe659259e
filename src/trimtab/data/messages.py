"""Read chat messages, as Hugging Face, OpenAI and ShareGPT write them."""

import json
import re
from typing import Any

from trimtab.data.content import Content, Message, Response
from trimtab.data.tables import Row

SPEAKERS = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
KEPT = ("reasoning_content", "tool_call_id", "name")  # beside the role, the text and any tool calls


def read_message(row: Row, cells: dict[str, Any]) -> Message:
    turn = {key: value for key, value in Row(row.where, cells).plain.items() if value is not None}
    speaker, said = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls")
    if speaker == "function_call":
        said, calls = "", said
    if isinstance(said, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in said):
        said = "".join(str(part.get("text", part.get("value"))) for part in said)
    said = "" if said is None and calls else said
    if not isinstance(speaker, str) or not isinstance(said, str):
        raise row.error('each message needs a role and text: {"role": "user", "content": "..."}.')
    speaker = speaker.strip().lower()
    message: Message = {"role": SPEAKERS.get(speaker, speaker), "content": checked_text(row, said)}
    message |= {key: checked_text(row, str(turn[key])) for key in KEPT if turn.get(key)}
    return message | (
        {"tool_calls": [_call(row, call) for call in _functions(row, calls, "tool_calls")]} if calls else {}
    )


def with_tools(row: Row, prompt: Content) -> Content:
    """Attach the row's `tools` to the first message, so that they travel with the prompt."""
    nested = [cell.get("tools") for cell in row.plain.values() if isinstance(cell, dict) and "messages" in cell]
    if isinstance(prompt, str) or not (cell := next(filter(None, [row.plain.get("tools"), *nested]), None)):
        return prompt
    if "{" not in str(cell):  # it holds no schemas, so it is an ordinary column of that name
        return prompt
    tools = _functions(row, cell, "tools")
    return [prompt[0] | {"tools": tools}, *prompt[1:]] if tools else prompt


def as_response(message: Message) -> Response:
    return message if message.keys() & {"tool_calls", "reasoning_content"} else message["content"]


def checked_text(row: Row, text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise row.error("its text holds half of a Unicode character, as if it was cut there. Remove it.")
    return text


def _functions(row: Row, cell: Any, column: str) -> list[dict[str, Any]]:
    """Return tools or calls in the form that chat templates expect: {"type": "function", "function": {"name": ...}}."""
    entries = _parsed(row, cell, column)
    entries = entries if isinstance(entries, list) else [entries]
    wrapped = [e if isinstance(e, dict) and "function" in e else {"type": "function", "function": e} for e in entries]
    if not all(isinstance(e["function"], dict) and isinstance(e["function"].get("name"), str) for e in wrapped):
        raise row.error(f'each of its {column} needs a name: {{"function": {{"name": "..."}}}}.')
    return wrapped


def _call(row: Row, call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI writes a call's arguments as JSON text, where templates expect a mapping."""
    arguments = _parsed(row, call["function"].get("arguments") or {}, "tool call's arguments")
    return call | {"function": call["function"] | {"arguments": arguments}}


def _parsed(row: Row, cell: Any, what: str) -> Any:
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except ValueError as error:
        raise row.error(f"its {what} are not valid JSON: {error}. Mend them.") from error
