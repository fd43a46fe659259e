"""Find the fields of a dialogue that its chat template leaves out.

A template may trim or escape a text, and one text may quote another. So each field is replaced by a marker of its own.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache

from trimtab.data.content import (
    END_THINK,
    FIELDS,
    PROBE,
    THINK,
    Content,
    Message,
    Messages,
    Response,
    is_learned,
    prefill_of,
    standard,
    thought,
    turns_of,
)
from trimtab.data.templates import PROBE_TOOL, ChatTemplate

_MARKER = re.compile(r"Zq\d{7}")  # Mistral's templates want ids of nine letters and digits


def unrendered_fields(template: ChatTemplate, prompt: Content, responses: Sequence[Response] = ()) -> set[str]:
    """Return the names of the fields that reach no token, in any turn."""
    if isinstance(prompt, str) or not template.tokenizer.chat_template:
        return set()
    if not responses and prefill_of(prompt) is not None:
        prompt = prompt[:-1]
    missing: set[str] = set()
    for turns in [standard([*prompt, *turns_of(each)]) for each in responses] or [standard(prompt)]:
        markers = _Markers()
        found = _rendered_markers(template, json.dumps(list(map(markers.put_in, turns))), bool(responses))
        missing |= {name for marker, name in markers.names if marker not in found}
        for name in {name for turn in turns for name in turn} - FIELDS:  # the template may check their values
            without = [{key: value for key, value in turn.items() if key != name} for turn in turns]
            missing |= {name} if template.render(without, False) == template.render(turns, False) else set()
    return missing


@lru_cache(64)  # once their texts are markers, most rows are alike
def _rendered_markers(template: ChatTemplate, dialogue: str, is_answered: bool) -> frozenset[str]:
    turns: Messages = json.loads(dialogue)
    if not is_answered:
        return frozenset(_MARKER.findall(template.render(turns, True)))
    # An answer that is learned may keep what a later turn drops from it.
    answers = [template.written(PROBE, turn)[1] for turn in turns[:-1] if is_learned(turn)]
    return frozenset(_MARKER.findall("".join([*template.written(turns[:-1], turns[-1]), *answers])))


class _Markers:
    def __init__(self) -> None:
        self.names: list[tuple[str, str]] = []  # each marker, and the name of its field
        self.ids: dict[str, str] = {}

    def put_in(self, turn: Message) -> Message:
        role, text = turn["role"], turn["content"]
        marked = turn | {"content": self._new(f"{role} content") if text.rpartition(END_THINK)[2].strip() else ""}
        if thought(text):
            marked["content"] = f"{THINK}{self._new(f'{THINK} in content')}{END_THINK}{marked['content']}"
        for key, name in (
            ("reasoning_content", "reasoning_content"),
            ("name", "tool name" if role == "tool" else "name"),
        ):
            marked |= {key: self._new(name)} if turn.get(key, "").strip() else {}
        if "tool_call_id" in turn:
            marked["tool_call_id"] = self._id(turn["tool_call_id"], "tool_call_id")
        if "tools" in turn:
            marked["tools"] = [{"type": "function", "function": PROBE_TOOL | {"name": self._new("tools")}}]
        if "tool_calls" in turn:
            marked["tool_calls"] = list(map(self._call, turn["tool_calls"]))
        return marked

    def _call(self, call: Message) -> Message:
        arguments = call["function"]["arguments"]
        names = arguments if isinstance(arguments, dict) else ()
        function = {"name": self._new("tool_calls"), "arguments": dict.fromkeys(names, "")}
        if names:
            function["arguments"] = dict.fromkeys(names, self._new("tool_calls.arguments"))
        return call | {"function": function} | ({"id": self._id(call["id"], "tool_calls.id")} if "id" in call else {})

    def _id(self, id_: str, name: str) -> str:
        """A call and its result keep sharing their id."""
        if id_ in self.ids:
            self.names.append((self.ids[id_], name))
        else:
            self.ids[id_] = self._new(name)
        return self.ids[id_]

    def _new(self, name: str) -> str:
        self.names.append((f"Zq{len(self.names):07}", name))
        return self.names[-1][0]
