"""Read chat messages, as Hugging Face, OpenAI and ShareGPT write them."""

import json
import re
from typing import Any

from trimtab.data.cells import checked_text, structured
from trimtab.data.content import Content, Message, Messages, Response
from trimtab.data.formats.json_text import loads
from trimtab.data.rows import MAX_TURNS, Row, plain_name

SPEAKERS = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
KEPT = ("reasoning_content", "tool_call_id", "name")  # beside the role, the text and any tool calls
ANSWER_MARK = "\n\nAssistant:"  # in a transcript

_ROLES = ("system", "developer", "user", "assistant", "tool", *SPEAKERS)
_SPELLED = re.compile(r"""\s*(\[\s*)?\{\s*['"]""")
_SPEAKER = re.compile(rf"""['"](role|from)['"]:\s*['"]({"|".join(_ROLES)})['"]""", re.IGNORECASE)
_SAID = re.compile(r"""['"](content|value)['"]:""", re.IGNORECASE)
# Anthropic's transcripts, and the prompts of HelpSteer2.
_TURN_MARK = re.compile(r"(?:\A|\n\n)(Human|Assistant):|\n?<extra_id_1>(User|Assistant)\n")


def is_message(cell: dict[Any, Any]) -> bool:
    return not cell.keys().isdisjoint(("role", "from", "messages"))


def spells_messages(cell: Any) -> bool:
    """Return whether a cell is a text that stands for chat messages, as a CSV file must hold them."""
    return isinstance(cell, str) and bool(_SPELLED.match(cell) and _SPEAKER.search(cell) and _SAID.search(cell))


def unspelled(row: Row, column: str, cell: Any) -> Any:
    """Return the messages that a text stands for. Any other cell stays as it is."""
    if not spells_messages(cell):
        return cell
    value = structured(row, cell)
    if isinstance(value, str) and row.separator is not None:
        raise row.error(f"its {column} starts as chat messages, but is cut short or mistyped. Write them as JSON.")
    entries = value if isinstance(value, list) else [value]
    return value if all(isinstance(each, dict) and is_message(_plain(each)) for each in entries) else cell


def read_messages(row: Row, turns: list[dict[str, Any]]) -> Messages:
    return [_message(row, _plain(turn)) for turn in within_limit(row, turns)]


def within_limit(row: Row, turns: list[Any]) -> list[Any]:
    if len(turns) > MAX_TURNS:
        raise row.error(f"its dialogue has more than {MAX_TURNS:,} turns, the limit. Shorten it.")
    return turns


def is_transcript(text: Any) -> bool:
    return isinstance(text, str) and text.lstrip("\n").startswith("Human:") and ANSWER_MARK in text


def as_turns(prompt: str) -> Messages:
    """Return a plain prompt as the user's turn or, if it is a transcript, as the turns that it marks."""
    if not (is_transcript(prompt) or "<extra_id_1>Assistant\n" in prompt):
        return [{"role": "user", "content": prompt}]
    opening, *rest = _TURN_MARK.split(prompt)
    speakers = ["user", *((one or other).lower() for one, other in zip(rest[::3], rest[1::3], strict=True))]
    turns = zip(speakers, map(str.strip, [opening, *rest[2::3]]), strict=True)
    return [{"role": SPEAKERS.get(who, who), "content": text} for who, text in turns if text] or as_turns("")


def _plain(turn: dict[Any, Any]) -> dict[str, Any]:
    return {plain_name(str(key)): value for key, value in turn.items() if value is not None}


def _message(row: Row, turn: dict[str, Any]) -> Message:
    speaker, said = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls")
    if speaker == "function_call":
        said, calls = "", said
    if isinstance(said, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in said):
        said = "".join(str(part.get("text", part.get("value"))) for part in said)
    said = "" if said is None and calls else said
    if not isinstance(speaker, str) or not isinstance(said, str):
        raise row.error('each message needs a role and text: {"role": "user", "content": "..."}.')
    speaker = checked_text(row, speaker).strip().lower()
    if speaker not in _ROLES:
        row.remarks.append("odd_role")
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
    row.uses["tools"] = "tools"
    return [prompt[0] | {"tools": tools}, *prompt[1:]] if tools else prompt


def as_response(message: Message) -> Response:
    return message if message.keys() & {"tool_calls", "reasoning_content"} else message["content"]


def _functions(row: Row, cell: Any, column: str) -> list[dict[str, Any]]:
    """Return tools or calls in the form that chat templates expect: {"type": "function", "function": {"name": ...}}."""
    entries = _parsed(row, structured(row, cell), column)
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
        value = loads(cell) if isinstance(cell, str) else cell
        checked_text(row, json.dumps(value, ensure_ascii=False))
        return value
    except (ValueError, TypeError) as error:
        raise row.error(f"its {what} are not valid JSON: {error}. Mend them.") from error
