"""The world that an agent acts in. It deals in messages, and sees no tokens.

One worker imports the user's code. Each conversation runs in a fork of it, so no call can hold up or harm another's.
"""

import math
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from trimtab.data.codec import Codec
from trimtab.data.content import PROBE, Message, Messages, Prompt
from trimtab.data.tool_calls import CallReader
from trimtab.distributed import ranks
from trimtab.errors import InputError, TransientError
from trimtab.forks import ForkedWorker
from trimtab.redaction import without_credentials, without_secrets
from trimtab.rollouts.toolbox import Description, Opening, Outcome, Result, Setup, Toolbox, failure, use
from trimtab.worker import Fault, TimedOut, Worker

if TYPE_CHECKING:  # the training core runs without pydantic
    from trimtab.config.environment import EnvironmentSettings
    from trimtab.data.sources import Sources

SETUP_SECONDS = 600.0  # for the imports, and for making and resetting an instance
LEAST_ROOM = 16  # tokens beside the tools
MALFORMED = {"role": "tool", "name": "unknown", "content": failure("malformed", "The call is malformed.").text}


class Reply(NamedTuple):
    messages: Messages  # none if the conversation is over
    errors: Counter[str]
    done: bool = False


class Environment:
    def __init__(self, setup: Setup, settings: "EnvironmentSettings", max_length: int | None = None) -> None:
        """`max_length` bounds the tokens of a conversation before any of the model's turns."""
        self.setup, self.settings, self.max_length = setup, settings, max_length
        self.concurrency, self.threads = settings.concurrency, ThreadPoolExecutor(settings.concurrency)
        self.parent = Worker({"PYTHONHASHSEED": "0"} | without_credentials(os.environ))  # sets then keep one order
        _surely(self.parent, setup, "The import", SETUP_SECONDS, Toolbox.warm_up)

    @classmethod
    def of(cls, settings: "EnvironmentSettings", sources: "Sources", max_length: int | None = None) -> Self:
        located = partial(sources.user_code, declared=settings.files)
        setup = Setup(
            functions=tuple(located(tool) for tool in settings.tools if isinstance(tool, str)),
            mcp=tuple(tool.mcp for tool in settings.tools if not isinstance(tool, str)),
            factory=located(settings.factory) if settings.factory else None,
            openenv=settings.openenv,
            user=located(settings.user) if settings.user else None,
            max_result=settings.max_result,
        )
        return cls(setup, settings, max_length)

    def check(self, codec: Codec, max_new_tokens: int) -> None:
        """Refuse a model that cannot hold these conversations."""
        if self.description.tools:
            CallReader(codec).check()
        if (needed := self.tool_tokens(codec)) + LEAST_ROOM > (room := self.room(codec, max_new_tokens)):
            raise InputError(
                f"the tools take {needed:,} tokens, and a conversation has only {room:,}. "
                "Raise data.max_length, name fewer tools, or use a model with a longer context."
            )

    def room(self, codec: Codec, max_new_tokens: int) -> int:
        return codec.room_for_prompt(max_new_tokens, self.max_length)

    def tool_tokens(self, codec: Codec) -> int:
        """Return the length of the longest prompt that holds little but tools."""
        lists = (tools + self.description.served for tools in self.description.python.values())
        return max(len(codec.encode([PROBE[0] | ({"tools": tools} if tools else {})])) for tools in lists)

    @cached_property
    def description(self) -> Description:
        """Finding it calls no tool."""
        seconds = max(self.settings.timeout, SETUP_SECONDS * bool(self.setup.factory or self.setup.functions))
        worker = ForkedWorker(self.parent)  # one rank asks, since a server may have only one session
        return ranks.on_rank_zero(lambda: _surely(worker, self.setup, "Listing the tools", seconds, Toolbox.describe))

    @cached_property
    def sessions(self) -> list["Session"]:
        """Each starts its process when it is first used."""
        return [
            Session(ForkedWorker(self.parent), self.setup, self.description, self.settings.timeout)
            for _ in range(self.settings.concurrency)
        ]


class Session:
    """The environment's side of one conversation at a time."""

    def __init__(self, worker: Worker, setup: Setup, described: Description, timeout: float) -> None:
        self.worker, self.setup, self.described, self.timeout = worker, setup, described, timeout

    def open(self, prompt: Prompt, seed: int) -> Opening:
        self.task, self.is_lost = (self.described, prompt.columns | {"prompt": prompt.content}, seed), False
        return self._reset()

    def respond(self, messages: Messages, is_malformed: bool, may_go_on: bool) -> Reply:
        """Answer the model's turn, which is the last of the messages."""
        if is_malformed:
            return Reply([MALFORMED], Counter(["malformed"]))
        if calls := messages[-1].get("tool_calls"):
            return self._results(calls)
        said = self._surely("environment.user", Toolbox.reply, messages) if self.setup.user and may_go_on else None
        return Reply([] if said is None else [{"role": "user", "content": without_secrets(said)}], Counter())

    def close(self) -> Outcome:
        outcome = self._surely("The environment's get_reward", Toolbox.close)
        return outcome._replace(reward=math.nan) if self.is_lost else outcome

    def _results(self, calls: list[Message]) -> Reply:
        """A turn's calls run in order, since one may change what the next finds."""
        messages, errors = [], Counter[str]()
        for name, arguments in ((each["function"]["name"], each["function"]["arguments"]) for each in calls):
            result = self._call(name, arguments)
            messages.append({"role": "tool", "name": name, "content": without_secrets(result.text)})
            errors.update(filter(None, [result.error]))
            if result.done:
                break
        return Reply(messages, errors, result.done)

    def _call(self, name: str, arguments: dict[str, Any]) -> Result:
        try:
            result = self.worker.call(use, self.setup, Toolbox.call, name, arguments, timeout=self.timeout)
        except TimedOut:
            result = failure("timeout", f"The tool did not return within {self.timeout:g} s.")
        except Fault:
            result = failure("crash", "The tool crashed.")
        if not self.worker.is_running:
            # Its state has gone with it. The model may go on, but a fresh start must not earn a reward.
            self.is_lost = bool(self.setup.factory or self.setup.openenv)
            self._reset()
        elif result.error and (self.setup.mcp or self.setup.openenv):
            self._require_servers()
        return result

    def _require_servers(self) -> None:
        """A call that failed because its server is down says nothing of the model."""
        try:
            self.worker.call(use, self.setup, Toolbox.require_servers, timeout=self.timeout)
        except Fault:
            raise _silent(self.setup) from None

    def _reset(self) -> Opening:
        seconds = max(self.timeout, SETUP_SECONDS * bool(self.setup.factory))
        return _surely(self.worker, self.setup, "The environment's reset", seconds, Toolbox.open, *self.task)

    def _surely(self, what: str, method: Callable[..., Any], *arguments: Any) -> Any:
        return _surely(self.worker, self.setup, what, self.timeout, method, *arguments)


def _surely(worker: Worker, setup: Setup, what: str, seconds: float, *call: Any) -> Any:
    """Run code that the model did not call. Its fault is the user's, and no observation."""
    try:
        return worker.call(use, setup, *call, timeout=seconds)
    except Fault as fault:
        is_in_users_code = any(str(code.file) in fault.lines for code in (setup.factory, setup.user) if code)
        if isinstance(fault, TimedOut) and (setup.mcp or setup.openenv) and not is_in_users_code:
            outage = _silent(setup)
            outage.was_retried = seconds >= SETUP_SECONDS  # which was wait enough
            raise outage from None
        remedy = "Mend it, or raise environment.timeout" if isinstance(fault, TimedOut) else "Mend it"
        raise InputError(f"{what} {fault.what}. {remedy}.{fault.lines}") from None


def _silent(setup: Setup) -> TransientError:
    servers = " or ".join(filter(None, [*setup.mcp, setup.openenv]))
    return TransientError(f"{servers} does not answer. Check that the server is up, or raise environment.timeout.")
