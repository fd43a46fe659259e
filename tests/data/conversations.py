"""Random conversations with tools, reasoning and loss marks, written as each tool would write them."""

import json
from typing import NamedTuple

PIECES = ["soup", " ", "é", "🍰", '"', "'", "\\", "\n", "{", "}", "null", "0"]
TOOLS = [
    {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}},
    {"name": "wait", "parameters": {"type": "object", "properties": {"minutes": {"type": "integer"}}}},
]


class Said(NamedTuple):
    role: str
    text: str = ""
    reasoning: str = ""
    call: dict | None = None  # its name and arguments
    learned: bool = True


def conversation(rng, exchanges, tools=True, reasoning=True):
    def text():
        return f"{rng.randrange(1000)}{''.join(rng.choices(PIECES, k=rng.randrange(4)))}."

    def answer(**fields):
        return Said("assistant", reasoning=text() * (reasoning and rng.random() < 0.5), **fields)

    turns = [Said("system", text())] * rng.randrange(2)
    for _ in range(exchanges):
        turns.append(Said("user", text()))
        for _ in range(rng.randrange(3) * tools):
            name, arguments = rng.choice([("tide", {"port": text()}), ("wait", {"minutes": rng.randrange(9)})])
            call = {"name": name, "arguments": arguments}
            turns += [answer(call=call, learned=rng.random() < 0.8), Said("tool", text())]
        turns.append(answer(text=text(), learned=rng.random() < 0.8))
    first = next(place for place, turn in enumerate(turns) if turn.role == "assistant")
    return [*turns[:first], turns[first]._replace(learned=True), *turns[first + 1 :]]


def _filled(**fields):
    return {name: value for name, value in fields.items() if value}


def _as_text(call):
    return call and call | {"arguments": json.dumps(call["arguments"], separators=(",", ":"))}


def _mark(turn, name, learned=1, context=0):
    return {name: learned if turn.learned else context} if turn.role == "assistant" else {}


def _wrapped(functions):
    return [{"type": "function", "function": each} for each in functions if each]


def for_template(turns, reasoning="reasoning_content", text_arguments=False):
    """The messages as `apply_chat_template` takes them."""
    messages = []
    for turn in turns:
        call = turn.call
        if call and text_arguments:
            call = call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        fields = _filled(tool_calls=_wrapped([call]), **{reasoning or "reasoning_content": turn.reasoning})
        messages.append({"role": turn.role, "content": turn.text} | fields)
    return messages


def hugging_face(turns):
    messages = [
        message | _mark(turn, "train", True, False) for message, turn in zip(for_template(turns), turns, strict=True)
    ]
    return {"messages": messages, "tools": _wrapped(TOOLS)}


def openai(turns):
    def message(turn):
        calls = [call | {"id": "call_1"} for call in _wrapped([_as_text(turn.call)])]
        fields = _filled(reasoning=turn.reasoning, tool_calls=calls, tool_call_id="call_1" * (turn.role == "tool"))
        return {"role": turn.role, "content": turn.text or None} | fields | _mark(turn, "weight")

    return {"messages": list(map(message, turns)), "tools": _wrapped(TOOLS)}


def openai_functions(turns):
    def message(turn):
        role = {"role": "function", "name": "tide"} if turn.role == "tool" else {"role": turn.role}
        fields = _filled(content=turn.text, thinking=turn.reasoning, function_call=_as_text(turn.call))
        return role | fields | _mark(turn, "masked", False, True)

    return {"messages": list(map(message, turns)), "functions": TOOLS}


def openai_responses(turns):
    def items(turn):
        if turn.role == "tool":
            return [{"type": "function_call_output", "call_id": "call_1", "output": turn.text}]
        summary = [{"type": "summary_text", "text": turn.reasoning}]
        text = {"role": turn.role, "content": [{"type": "output_text", "text": turn.text}]} | _mark(turn, "weight")
        call = [{"type": "function_call", "call_id": "call_1"} | _as_text(turn.call)] if turn.call else []
        return [{"type": "reasoning", "summary": summary}] * bool(turn.reasoning) + [text, *call]

    tools = [{"type": "function"} | tool for tool in TOOLS]
    return {"messages": [item for turn in turns for item in items(turn)], "tools": tools}


def anthropic(turns):
    def message(turn):
        blocks = [{"type": "text", "text": turn.text}] * bool(turn.text)
        if turn.role == "tool":
            return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": blocks}]}
        if turn.call:
            blocks = [{"type": "tool_use", "id": "call_1", "name": turn.call["name"], "input": turn.call["arguments"]}]
        thinking = [{"type": "thinking", "thinking": turn.reasoning, "signature": "x"}] * bool(turn.reasoning)
        return {"role": turn.role, "content": thinking + blocks} | _mark(turn, "trainable", True, False)

    return {
        "system": [{"type": "text", "text": turn.text} for turn in turns if turn.role == "system"],
        "messages": [message(turn) for turn in turns if turn.role != "system"],
        "tools": [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in TOOLS],
    }


def llama_factory(turns):
    def message(turn):
        values = _filled(reasoning=turn.reasoning, text=turn.text, tool_call=turn.call and json.dumps(turn.call))
        blocks = [{"type": kind, "value": value} for kind, value in values.items()]
        return {"role": turn.role, "content": blocks} | _mark(turn, "loss_weight", 1.0, 0.0)

    return {"messages": list(map(message, turns)), "tools": json.dumps(_wrapped(TOOLS))}


def sharegpt(turns):
    def message(turn):
        speaker = {"user": "human", "assistant": "gpt", "tool": "observation"}.get(turn.role, turn.role)
        said = {"from": "function_call", "value": json.dumps(turn.call)} if turn.call else {"value": turn.text}
        return {"from": speaker} | said | _filled(reasoning_content=turn.reasoning) | _mark(turn, "weight")

    return {"conversations": list(map(message, turns)), "tools": json.dumps(TOOLS)}


def ms_swift(turns):
    def message(turn):
        role = "tool_call" if turn.call else {"tool": "tool_response"}.get(turn.role, turn.role)
        said = {"role": role, "content": turn.text or json.dumps(turn.call)}
        return said | _filled(reasoning_content=turn.reasoning) | _mark(turn, "loss", True, False)

    return {"messages": list(map(message, turns)), "tools": json.dumps(_wrapped(TOOLS))}


LAYOUTS = [hugging_face, openai, openai_functions, openai_responses, anthropic, llama_factory, sharegpt, ms_swift]
