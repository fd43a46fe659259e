"""Read a model's calls with transformers' response parsing.

Few tokenizers have the `response_template` that this needs. For the others, one is derived from how the chat template
writes a call, and is trusted only if it reads that call back.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from trimtab.data.codec import Codec
from trimtab.data.content import (
    END_THINK,
    PROBE,
    THINK,
    Message,
    Schema,
    as_call,
    as_message,
    calling,
    without_reasoning,
)
from trimtab.errors import InputError

REMEDY = (
    "Use a model that calls tools, or set data.chat_template to a template that has them and teach it with "
    "data.demonstrations. `trimtab init DIR --recipe agent` writes such a template."
)

_NAME, _ARGUMENTS = "probe_tool", {"first_key": "FIRST", "second_key": "SECOND"}
_TEXTS = {"type": "object", "properties": {key: {"type": "string", "description": "Text."} for key in _ARGUMENTS}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _TEXTS}}]
_TAG = re.compile(r"<[^<>\s=]+>|\[[A-Z_]+\]")


class Malformed(ValueError):
    """The model began a call that cannot be read."""


@dataclass(frozen=True)
class CallReader:
    codec: Codec

    def check(self) -> None:
        """Refuse a model that cannot be shown tools, or whose calls cannot be read."""
        asked, chat = [PROBE[0] | {"tools": _TOOLS}], self.codec.chat
        if not (self.codec.tokenizer.chat_template and _NAME in chat.render(asked, True) and _NAME in self._example):
            raise InputError(f"the model's chat template has no tools. {REMEDY}")
        before, written = chat.written(asked, calling(_NAME, _ARGUMENTS))
        with suppress(ValueError):
            turn = self.read(self.codec.ids(before), self.codec.ids(written.rstrip()), _TOOLS)
            if turn.get("tool_calls") == [as_call(_NAME, _ARGUMENTS)]:
                return
        raise InputError(
            f"the model writes a call as {self._example!r}, which cannot be read. "
            f"Add a `response_template` to its tokenizer_config.json, as transformers describes. Or: {REMEDY}"
        )

    def read(self, context: list[int], ids: list[int], tools: list[Schema]) -> Message:
        """Return the message that a whole turn spells. Its last token is the one that ends it."""
        tokenizer = self.codec.tokenizer
        if tokenizer.response_template:
            template, prefix = tokenizer.response_template, self.codec.spelled(context)
        else:
            template, prefix, ids = self.derived_template, self.codec.chat.opened_reasoning, ids[:-1]
        try:
            parsed = tokenizer.parse_response(ids or "", template, prefix=prefix, tools=tools)
            functions = [call["function"] for call in parsed.get("tool_calls") or ()]
            calls = [as_call(each["name"], each.get("arguments") or {}) for each in functions]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise Malformed from error
        content = (parsed.get("content") or "").removesuffix(tokenizer.eos_token or "")
        is_typed = (
            isinstance(each["name"], str) and isinstance(each.get("arguments") or {}, dict) for each in functions
        )
        if not all(is_typed) or (not calls and self._opening and self._opening in content):
            raise Malformed
        reasoning = parsed.get("reasoning_content") or parsed.get("thinking")
        parts = {"reasoning_content": reasoning, "tool_calls": calls}
        return as_message(content) | {name: part for name, part in parts.items() if part}

    @cached_property
    def _example(self) -> str:
        """A call as the model would write it, without the token that ends the turn."""
        try:
            _, written = self.codec.chat.written([PROBE[0] | {"tools": _TOOLS}], calling(_NAME, _ARGUMENTS))
        except InputError:
            return ""
        return without_reasoning(self.codec.spelled(self.codec.ids(written.rstrip())[:-1])).strip()

    @cached_property
    def _opening(self) -> str:
        """The tag that opens a call, if there is one."""
        return ["", *_TAG.findall(self._example.partition(_NAME)[0])][-1]

    @cached_property
    def derived_template(self) -> Schema:
        reasoning = {"open": THINK, "close_pattern": rf"{END_THINK}\s*"}
        text = {"content_args": {"strip": False}}
        fields = {"reasoning_content": reasoning, "tool_calls": self._calls() | {"repeats": True}, "content": text}
        return {"start_anchor": "\0", "fields": fields}  # the prefix holds no earlier turn to skip

    def _calls(self) -> Schema:
        """Templates write one JSON object in tags, a name beside JSON arguments, or a tag for each argument."""
        before, _, after = self._example.partition(_NAME)
        before = before[before.rfind(self._opening) :] if self._opening else before
        named = rf"{_loosely(before)}\s*(?P<name>[\w.-]+)\s*"
        by_name = {"transform": as_call("{name}", "{content}")}  # type: ignore[arg-type]
        if arguments := re.search(_loosely(json.dumps(_ARGUMENTS)), after):
            between, end = after[: arguments.start()], after[arguments.end() :]
            closing = _TAG.search(end)
            if closing and self._opening and '"arguments"' in between:
                whole = {"type": "function", "function": "{content}"}
                tags = {
                    "open_pattern": rf"\n?{re.escape(self._opening)}",
                    "close_pattern": rf"{re.escape(closing[0])}\s*",
                }
                return tags | {"content": "json", "transform": whole}
            close = _loosely(end[: closing.end()]) if closing else rf"{_loosely(end)}\s*(\Z|(?={_loosely(before)}))"
            return {"open_pattern": named + _loosely(between), "close_pattern": close, "content": "json"} | by_name
        parts = re.split("|".join([*_ARGUMENTS, *_ARGUMENTS.values()]), after)
        head, key_to_value, value_to_key, _, end = parts
        name_end, key_start = head[: head.rindex("<")], head[head.rindex("<") :]
        value_end = value_to_key.removesuffix(key_start)
        pair = (
            rf"{_loosely(key_start)}(?P<key>[\w.-]+){_loosely(key_to_value)}\s*(?P<value>.*?)\s*{_loosely(value_end)}"
        )
        return by_name | {
            "open_pattern": named + _loosely(name_end),
            "close": ["", *_TAG.findall(end)][-1],
            "content": "xml-inline",
            "content_args": {"tag_pattern": pair, "value_parser": {"name": "text"}},
        }


def _loosely(text: str) -> str:
    """Return a pattern for this text, with any space or none in place of its own."""
    return r"\s*".join(map(re.escape, text.split()))
