"""The record of one conversation between a policy and an environment."""

import io
import json
import pickle
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from trimtab.data.content import Message, Messages
from trimtab.user_code import UserCode

ERRORS = ("exception", "timeout", "crash", "unknown", "malformed")  # the ways in which a call fails
LARGEST_ATTRIBUTE = 2**20  # bytes


class Snapshot(NamedTuple):
    """An environment's instance as a rollout left it. The instance itself goes on to serve the next rollout."""

    factory: UserCode
    kind: bytes
    attributes: dict[str, bytes]

    @classmethod
    def of(cls, factory: UserCode, instance: object) -> Self:
        """It leaves out attributes that are large or cannot be pickled, such as a data set or a connection."""
        names = [*getattr(instance, "__dict__", ()), *getattr(instance, "__slots__", ())]
        attributes = {name: each for name in names if (each := _pickled(getattr(instance, name, None)))}
        return cls(factory, _pickled(type(instance)) or pickle.dumps(_Copy), attributes)

    def restored(self) -> Any:
        self.factory.load()  # so that pickle finds its module
        instance = object.__new__(pickle.loads(self.kind))
        for name, value in self.attributes.items():
            object.__setattr__(instance, name, pickle.loads(value))
        return instance


@dataclass
class Episode:
    prompt: Messages  # with what the environment's `reset` added
    tools: list[dict[str, Any]]
    max_new_tokens: int  # in one turn
    turns: Messages = field(default_factory=list)  # all that followed the prompt
    turn_tokens: list[int] = field(default_factory=list)  # that the policy sampled in each of its turns
    calls: int = 0
    errors: Counter[str] = field(default_factory=Counter)  # by their names in ERRORS
    reward: float | None = None  # the environment's own; NaN if a crash has lost it
    instance: Snapshot | None = None

    @property
    def messages(self) -> Messages:
        return self.prompt + self.turns

    @property
    def has_answer(self) -> bool:
        return bool(self.turns) and self.turns[-1]["role"] == "assistant" and "tool_calls" not in self.turns[-1]

    @property
    def before_answer(self) -> Messages:
        """The conversation without the answer that closes it, if one does. Its first message holds the tools."""
        first, *rest = self.messages[:-1] if self.has_answer else self.messages
        return [first | ({"tools": self.tools} if self.tools else {}), *rest]

    def counts(self) -> dict[str, int]:
        totals = {"turns": len(self.turn_tokens), "tool_calls": self.calls, "tool_errors": self.errors.total()}
        return totals | {f"tool_errors/{kind}": self.errors[kind] for kind in ERRORS}


def said(turn: Message) -> str:
    """Return a turn's text and the values that its calls pass, without the form that all calls share."""
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    values = (json.dumps(list(call["arguments"].values()) or call["name"], ensure_ascii=False)[1:-1] for call in calls)
    return " ".join([turn["content"], *values])


class _Copy:
    """Stands in for a class that pickle cannot find, such as one that is defined inside a function."""


class _SmallFile(io.BytesIO):
    def write(self, chunk: Any) -> int:
        if self.tell() > LARGEST_ATTRIBUTE or len(chunk) > LARGEST_ATTRIBUTE:
            raise OverflowError
        return super().write(chunk)


def _pickled(value: object) -> bytes | None:
    with suppress(Exception), _SmallFile() as file:
        pickle.dump(value, file, protocol=4)
        return file.getvalue()
    return None
