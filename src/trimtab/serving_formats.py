"""Read what MLflow's users send to a model, and write OpenAI-style answers."""

import json
import time
import uuid
from dataclasses import dataclass
from typing import Any, Self

from trimtab.data.cells import checked_text
from trimtab.data.content import Content, Messages
from trimtab.data.messages import read_messages, with_tools
from trimtab.data.rows import Row
from trimtab.sampling.sampler import Samples

MOST_CHOICES = 128
_REQUEST = Row("The request", {})  # names the place in error messages
_PROMPT_KEYS = ("messages", "prompt")
# OpenAI's options that trimtab does not have, with the value at which each does nothing.
_NEUTRAL = {
    "stream": False,
    "top_p": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "echo": False,
    "best_of": 1,
    "response_format": {"type": "text"},
}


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


@dataclass(frozen=True)
class OpenAIRequest:
    is_chat: bool
    model: str
    choices: int  # for each prompt
    stop: list[str]
    options: dict[str, Any]  # by the names of the model's own parameters

    @classmethod
    def read(cls, data: Any) -> Self | None:
        """Return None for any other input. A bare `prompt` is a column, and is answered with a list."""
        if not isinstance(data, dict) or not ("messages" in data or ("prompt" in data and len(data) > 1)):
            return None
        given = {name: value for name, value in data.items() if value is not None}
        for name, neutral in _NEUTRAL.items():
            if given.get(name, neutral) != neutral:
                raise _REQUEST.error(f"this model does not take {name}. Leave it out.")
        stop = [given["stop"]] if isinstance(given.get("stop"), str) else given.get("stop", [])
        if not isinstance(stop, list) or not all(text and isinstance(text, str) for text in stop):
            raise _REQUEST.error("stop must be a text, or a list of texts.")
        if not 1 <= (choices := _number(given, "n", int) if "n" in given else 1) <= MOST_CHOICES:
            raise _REQUEST.error(f"n must be between 1 and {MOST_CHOICES}.")
        options = {name: _number(given, name, float) for name in ("temperature", "beta") if name in given}
        options |= {"seed": _number(given, "seed", int)} if "seed" in given else {}
        for name in given.keys() & {"max_new_tokens", "max_tokens", "max_completion_tokens"}:
            options["max_new_tokens"] = _number(given, name, int)
        return cls("messages" in data, str(given.get("model", "trimtab")), choices, stop, options)

    def answer(self, samples: Samples) -> dict[str, Any]:
        choices = []
        for index, (whole, is_finished) in enumerate(zip(samples.texts, samples.finished.tolist(), strict=True)):
            text = min([whole, *(whole.partition(stop)[0] for stop in self.stop)], key=len)
            said = {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
            choices.append(
                {"index": index, **said, "finish_reason": "stop" if is_finished or text != whole else "length"}
            )
        read, written = sum(len(prompt.ids) for prompt in samples.prompts[:: self.choices]), int(samples.mask.sum())
        return {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": self.model,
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
