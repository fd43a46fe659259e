"""Read chat messages, as Hugging Face, OpenAI, Anthropic and ShareGPT write them, into the form in `content.py`."""

import json
import re
from typing import Any

from trimtab.data.cells import checked_text, shown, structured
from trimtab.data.content import (
    END_THINK,
    FIELDS,
    OTHER_ROLES,
    REASONING_KEYS,
    Content,
    Message,
    Messages,
    role_of,
    thought,
)
from trimtab.data.formats.json_text import loads
from trimtab.data.rows import MAX_COLUMNS, MAX_TURNS, Row, plain_name

SPEAKERS = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
ANSWER_MARK = "\n\nAssistant:"  # in a transcript

# A turn is learned unless one of these is false or 0, or one of the masks is true.
LOSS_MARKS = "weight loss loss_weight loss_scale loss_mask step_loss_mask train training trainable learn".split()  # noqa: SIM905
MASKS = ("masked", "mask")

# The types of content blocks.
_TEXT = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_REASONING = ("reasoning", "thinking", "redacted_thinking")
_CALL = ("tool_call", "tool_use", "function_call")
_RESULT = ("tool_result", "tool_response", "function_call_output")
_CALL_IDS = ("call_id", "tool_call_id", "tool_use_id", "id")

_EMPTY: tuple[object, ...] = ("", [], {})
_ROLES = ("system", "developer", "user", "assistant", "tool", *SPEAKERS, *OTHER_ROLES)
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
    entries = [_plain(each) if isinstance(each, dict) else {} for each in _listed(value)]
    return value if all(is_message(each) or _is_item(each) for each in entries) else cell


def read_messages(row: Row, turns: list[dict[str, Any]], column: str = "messages", template: str = "") -> Messages:
    """Return the messages of a column. An unknown field is kept if the chat `template` names it, and else counted."""
    messages: Messages = []
    was_item = False
    for number, turn in enumerate(map(_plain, within_limit(row, turns))):
        reader = _MessageReader(row, f"{column}[{number}]")
        # OpenAI's Responses API lists the reasoning, the text and the calls of one turn as items of their own.
        is_item = _is_item(turn)
        for message in reader.read({"role": "assistant", "content": [turn]} if is_item else turn, template):
            if (is_item or was_item) and messages and messages[-1]["role"] == message["role"] == "assistant":
                _extend(messages[-1], message)
            else:
                messages.append(message)
        was_item = is_item
    if tools := [tool for message in messages for tool in message.pop("tools", ())]:
        messages[0]["tools"] = tools
    return within_limit(row, messages)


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


def with_tools(row: Row, prompt: Content) -> Content:
    """Attach the row's `tools`, or OpenAI's older `functions`, to the first message, so that they travel with it."""
    if isinstance(prompt, str):
        return prompt
    holders = [row.plain, *(cell for cell in row.plain.values() if isinstance(cell, dict) and "messages" in cell)]
    for holder in holders:
        for column in ("tools", "functions"):
            if "{" in str(holder.get(column)):  # without schemas, it is an ordinary column of that name
                row.uses[column] = "tools"
                tools = _MessageReader(row, column).tools(holder[column])
                return [prompt[0] | {"tools": tools}, *prompt[1:]] if tools else prompt
    return prompt


class _MessageReader:
    """Reads one part of a message. It takes each field that it understands, so that those left over can be counted."""

    def __init__(self, row: Row, path: str) -> None:
        self.row, self.path = row, path  # such as messages[2].content[0]

    def read(self, turn: dict[str, Any], template: str) -> Messages:
        """Return the message, and one more for each tool result among its blocks."""
        speaker = self._text(turn, "role", "from", default=None).strip().lower()
        if speaker not in _ROLES:
            self.row.remarks.append("odd_role")
        role: Message = {"role": SPEAKERS.get(speaker, speaker), "content": ""}
        key, said = _take(turn, "content", "value", "text", "refusal")
        parts = self._fields(turn)
        if said is None and not any(part.keys() & {"tool_calls", "reasoning_content"} for part in parts):
            raise self._error('has no content. It needs a role and text: {"role": "user", "content": "..."}.')
        if said is not None:
            parts += self._at(f".{key}")._content(said, speaker, role_of(role))
        messages = [dict(role)]
        for part in parts:
            if "role" in part:
                messages += [part, dict(role)]
            else:
                _extend(messages[-1], part)
        messages = [each for each in messages if each != role] or [role]
        extra = self._loss_mark(turn, role_of(role))
        if turn.get("type") == "message":  # so it is, in OpenAI's Responses API
            del turn["type"]
        for key in [key for key in turn if key not in FIELDS and turn[key] not in _EMPTY]:
            if re.search(rf"""[.'"]{re.escape(key)}\b""", template):
                extra[key] = self._at(f".{key}")._json(turn.pop(key))
        self._leave(turn)
        return [each | extra if each["role"] == role["role"] else each for each in messages]

    def tools(self, cell: Any) -> list[dict[str, Any]]:
        """Return tools in the form that chat templates expect: {"type": "function", "function": {"name": ...}}."""
        tools = []
        for reader, tool in self._entries(cell):
            if "function" not in tool:
                own = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
                tool = {"function": {key: value for key, value in own.items() if key != "type"}}
            reader._text(dict(reader._at(".function")._object(tool["function"])), "name", default=None)
            tools.append(tool if "type" in tool else {"type": "function"} | tool)
        return tools

    def _fields(self, turn: dict[str, Any]) -> Messages:
        """Return what a message holds beside its role and content, as parts of a message."""
        parts: Messages = [{key: self._text(turn, key)} for key in ("name", "tool_call_id") if turn.get(key)]
        key, reasoning = _take(turn, *REASONING_KEYS)
        if reasoning:
            self.row.field_names["reasoning_content"] = key
            parts.append({"reasoning_content": self._at(f".{key}")._joined(reasoning)})
        key, calls = _take(turn, "tool_calls", "function_call", "function_calls")
        if calls:
            self.row.field_names["tool_calls"] = key
            parts.append({"tool_calls": self._at(f".{key}")._calls(calls)})
        for key in ("tools", "functions"):
            if "{" in str(turn.get(key)):
                parts.append({"tools": self._at(f".{key}").tools(turn.pop(key))})
        return parts

    def _content(self, said: Any, speaker: str, role: str) -> Messages:
        """Return the parts of a message's content. A tool's result is a whole message, with its role."""
        if speaker in ("function_call", "tool_call") and not _is_blocks(said):  # its content is the call
            text = said if isinstance(said, str) else ""
            calls = self._calls(text.rpartition(END_THINK)[2] or said)
            return [
                {"content": text * (speaker == "tool_call"), "reasoning_content": thought(text), "tool_calls": calls}
            ]
        if isinstance(said, str) or (role == "tool" and not _is_blocks(said)):
            return [{"content": self._joined(said, is_result=True)}]
        return [self._at(f"[{number}]")._block(block) for number, block in enumerate(_listed(said))]

    def _block(self, cell: Any) -> Message:
        if isinstance(cell, str):
            return {"content": checked_text(self.row, cell)}
        block = _plain(self._object(cell, "text or a content block"))
        kind = self._text(block, "type", default="text" if "text" in block else None)
        kind = plain_name(kind).replace("-", "_")
        part: Message
        if kind in _CALL:
            return {"tool_calls": self._calls(block.pop("value", None) or block.pop("tool_call", None) or block)}
        if kind in _TEXT:
            part = {"content": self._text(block, "text", "value", "refusal", default=None)}
        elif kind in _REASONING:
            key, text = _take(block, "thinking", "reasoning", "text", "value", "content", "summary")
            part = {"reasoning_content": self._at(f".{key}")._joined(text or "")}
        elif kind in _RESULT:
            key, result = _take(block, "content", "output", "value", "text", "result")
            links = {"name": self._text(block, "name"), "tool_call_id": self._text(block, *_CALL_IDS)}
            part = {"role": "tool", "content": self._at(f".{key}")._joined("" if result is None else result, True)}
            _extend(part, links)
        else:
            raise self._error(
                f"is a block of type {shown(kind)}. Only text, reasoning, tool calls and their results can be read. "
                "Remove it, or write it as text."
            )
        self._leave(block, f"{kind}.")
        return part

    def _joined(self, cell: Any, is_result: bool = False) -> str:
        """Return a text, or that of text blocks. A tool's result may also be any value, which becomes JSON."""
        if is_result and not (isinstance(cell, str) or _is_blocks(cell)):
            return json.dumps(self._json(cell), ensure_ascii=False)
        parts = [self._at(f"[{number}]")._block(block) for number, block in enumerate(_listed(cell))]
        if any(part.keys() != {"content"} for part in parts):
            raise self._error("must hold only text.")
        return "".join(part["content"] for part in parts)

    def _calls(self, cell: Any) -> list[dict[str, Any]]:
        """Return calls as {"type": "function", "function": {"name": ..., "arguments": {...}}}, with any `id`."""
        calls = []
        for reader, call in self._entries(cell):
            call, id_ = _plain(call), {}
            if text := reader._text(call, *_CALL_IDS):
                id_ = {"id": text}
            call.pop("type", None)
            if "function" in call:
                reader = reader._at(".function")
                call |= _plain(reader._object(call.pop("function")))
            key, arguments = _take(call, "arguments", "input", "args", "parameters")
            function = {"name": reader._text(call, "name", default=None)}
            function["arguments"] = reader._at(f".{key}")._parsed(arguments or {})
            calls.append({"type": "function", "function": function} | id_)
            self._leave(call, "tool_calls.")
        return calls

    def _loss_mark(self, turn: dict[str, Any], role: str) -> Message:
        """Return `weight: 0` for an answer that is not learned. A mark that cannot be followed stays, to be counted."""
        mark = {}
        for key in [key for key in turn if key in (*LOSS_MARKS, *MASKS)]:
            word = str(turn[key]).strip().lower()
            try:
                weight = float({"true": 1, "yes": 1, "": key not in MASKS, "false": 0, "no": 0}.get(word, word))
            except ValueError:
                if role != "assistant":
                    continue
                raise self._at(f".{key}")._error(f"is {shown(turn[key])}. Write 0 or 1, or false or true.") from None
            weight = 1 - weight if key in MASKS else weight
            if weight <= 0 and role == "assistant":
                mark = {"weight": 0}
            if weight == 0 or (weight == 1 and role == "assistant"):
                del turn[key]
        return mark

    def _entries(self, cell: Any) -> list[tuple["_MessageReader", dict[str, Any]]]:
        """Return the objects in a list, which may be written as JSON text, as may each of them."""
        entries = enumerate(_listed(self._parsed(structured(self.row, cell))))
        readers = [(self._at(f"[{number}]"), entry) for number, entry in entries]
        return [(reader, reader._object(structured(self.row, entry))) for reader, entry in readers]

    def _text(self, fields: dict[str, Any], *keys: str, default: str | None = "") -> str:
        """Take the first of these fields. Without a `default`, one is needed."""
        key, value = _take(fields, *keys)
        if default is None and (value is None or (key == "name" and value == "")):
            raise self._error(f"has no {key}. Add it.")
        if isinstance(value, list | dict):
            raise self._at(f".{key}")._error(f"is {shown(value)}. It must be text.")
        return checked_text(self.row, str(default if value is None else value))

    def _object(self, cell: Any, wanted: str = "an object") -> dict[str, Any]:
        if not isinstance(cell, dict):
            raise self._error(f"is {shown(cell)}. It must be {wanted}.")
        return cell

    def _parsed(self, cell: Any) -> Any:
        try:
            return self._json(loads(cell) if isinstance(cell, str) else cell)
        except ValueError as error:
            raise self._error(f"is not valid JSON: {error}. Mend it.") from error

    def _json(self, value: Any) -> Any:
        try:
            checked_text(self.row, json.dumps(value, ensure_ascii=False))
        except (ValueError, TypeError) as error:
            raise self._error(f"is not valid JSON: {error}. Mend it.") from error
        return value

    def _leave(self, fields: dict[str, Any], prefix: str = "") -> None:
        if len(self.row.unread) < MAX_COLUMNS:
            self.row.unread |= {prefix + key for key, value in fields.items() if value not in _EMPTY}

    def _at(self, step: str) -> "_MessageReader":
        return _MessageReader(self.row, self.path + step)

    def _error(self, fault: str) -> Exception:
        return self.row.error(f"{self.path} {fault}")


def _plain(turn: dict[Any, Any]) -> dict[str, Any]:
    return {plain_name(str(key)): value for key, value in turn.items() if value is not None}


def _listed(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _take(fields: dict[str, Any], *keys: str) -> tuple[str, Any]:
    """Remove the first of these fields that is filled, or else present, and its copies. Return its name and value."""
    present = [key for key in keys if key in fields] or [keys[0]]
    key = next((key for key in present if fields.get(key)), present[0])
    value = fields.get(key)
    for copy in [other for other in present if fields.get(other) == value]:
        fields.pop(copy, None)
    return key, value


def _is_item(turn: dict[str, Any]) -> bool:
    return not is_message(turn) and turn.get("type") in (*_REASONING, *_CALL, *_RESULT)


def _is_blocks(cell: Any) -> bool:
    """Return whether a cell holds content blocks, and not a tool's own data."""
    known = (*_TEXT, *_REASONING, *_CALL, *_RESULT, "image", "image_url", "input_image")
    return any(isinstance(each, dict) and each.get("type") in known for each in _listed(cell))


def _extend(message: Message, part: Message) -> None:
    """Add a part's text, reasoning and calls to those of a message."""
    for key, value in part.items():
        if key in ("content", "reasoning_content", "tool_calls", "tools") and key in message:
            message[key] = message[key] + value
        elif value or key == "weight":
            message[key] = value
