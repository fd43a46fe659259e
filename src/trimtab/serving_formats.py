"""Read what MLflow's users send to a model, and answer in the form of MLflow's chat models."""

import json
import time
import uuid
from typing import Any

from trimtab.data.cells import checked_text
from trimtab.data.content import Content, Messages, as_message
from trimtab.data.messages import read_messages, with_tools
from trimtab.data.rows import Row
from trimtab.sampling.sampler import Samples

_REQUEST = Row("The request", {})  # names the place in error messages
_PROMPT_KEYS = ("messages", "prompt")
_OPTIONS = {"temperature": "temperature", "beta": "beta", "seed": "seed"} | dict.fromkeys(
    ("max_new_tokens", "max_tokens", "max_completion_tokens"), "max_new_tokens"
)
# A serving engine's options, with the value at which each does nothing.
_NEUTRAL = {"stream": False, "n": 1, "stop": [], "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
_NEUTRAL |= {"logit_bias": {}, "logprobs": False, "response_format": {"type": "text"}}


def as_plain(data: Any) -> Any:
    """Return the input as Python's own types. MLflow may have made data frames and arrays of it."""
    if hasattr(data, "columns"):
        return [as_plain(row) for row in data.to_dict("records")]
    if hasattr(data, "tolist"):
        data = data.tolist()
    if isinstance(data, dict):
        return {key: as_plain(value) for key, value in data.items()}
    return [as_plain(item) for item in data] if isinstance(data, list | tuple) else data


def read_prompts(data: Any) -> list[Content]:
    """Return the prompts in a text, a conversation, a row or a column, or in a list of those."""
    match data:
        case str():
            return [checked_text(_REQUEST, data)]
        case {"role": list(roles), "content": list(contents)}:  # a conversation, by columns
            return read_prompts([{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)])
        case {"role": _}:
            return [_conversation([data])]
        case dict() if data:
            prompts = read_prompts(data[next((key for key in _PROMPT_KEYS if key in data), next(iter(data)))])
            return [with_tools(Row(_REQUEST.where, {"tools": data.get("tools")}), prompt) for prompt in prompts]
        case [{"role": _}, *_]:
            return [_conversation(data)]
        case list():
            return [prompt for item in data for prompt in read_prompts(_first_cell(item))]
    raise _REQUEST.error(f'a prompt must be text, or messages like {{"role": "user", "content": "..."}}: {data!r:.80}')


def from_json_text(prompt: Content) -> Content:
    """Return the conversation that a text spells in JSON."""
    try:
        return _conversation(json.loads(prompt)) if isinstance(prompt, str) else prompt
    except (ValueError, RecursionError) as error:
        raise _REQUEST.error(f"with `chat`, each text must be a list of messages in JSON: {error}") from error


def options_in(request: dict[str, Any]) -> dict[str, Any]:
    """Return the options that a request holds beside its prompt, by the names of the model's own parameters."""
    given = {name: value for name, value in request.items() if value is not None}
    for name, neutral in _NEUTRAL.items():
        if given.get(name, neutral) != neutral:
            raise _REQUEST.error(f"this model does not take {name}. For that, serve what `trimtab export` writes.")
    kinds = {name: float if name in ("temperature", "beta") else int for name in _OPTIONS if name in given}
    return {_OPTIONS[name]: _number(given, name, kind) for name, kind in kinds.items()}


def chat_completion(samples: Samples, model: str) -> dict[str, Any]:
    read, written = sum(len(prompt.ids) for prompt in samples.prompts), int(samples.mask.sum())
    choices = [
        {"index": n, "message": as_message(text), "finish_reason": "stop" if has_ended else "length"}
        for n, (text, has_ended) in enumerate(zip(samples.texts, samples.finished.tolist(), strict=True))
    ]
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def _conversation(messages: Any) -> Messages:
    if not (messages and isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        raise _REQUEST.error('a conversation must be a list of messages like {"role": "user", "content": "..."}.')
    read = read_messages(_REQUEST, messages)
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in read]


def _first_cell(item: Any) -> Any:
    """Return the prompt of a table's row. Any other item is one already."""
    return item[0] if isinstance(item, list) and item and isinstance(item[0], str) else item


def _number(request: dict[str, Any], name: str, kind: type) -> Any:
    if type(request[name]) not in (int, kind):
        raise _REQUEST.error(f"{name} must be a {'whole ' if kind is int else ''}number.")
    return request[name]
