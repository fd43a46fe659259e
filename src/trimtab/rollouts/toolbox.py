"""Users' tools, environments and simulated user, by TRL's contract. All of this runs in a worker."""

import asyncio
import atexit
import gc
import inspect
import math
import os
import random
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import psutil

from trimtab.data.content import Messages, Schema, clipped
from trimtab.data.episodes import Snapshot
from trimtab.errors import InputError, TransientError
from trimtab.rollouts.servers import Mcp, OpenEnv
from trimtab.user_code import UserCode

CHOOSER = "environment"  # the column that picks one of several factories


class Setup(NamedTuple):
    functions: tuple[UserCode, ...]
    mcp: tuple[str, ...]
    factory: UserCode | None
    openenv: str | None
    user: UserCode | None
    max_result: int


class Description(NamedTuple):
    python: dict[str | None, list[Schema]]  # the functions and each factory's methods, by the factory's name
    served: list[Schema]
    rewards: bool

    @property
    def tools(self) -> list[Schema]:
        every = [*(tool for tools in self.python.values() for tool in tools), *self.served]
        return [tool for place, tool in enumerate(every) if tool not in every[:place]]


class Opening(NamedTuple):
    tools: list[Schema]
    observation: str


class Result(NamedTuple):
    text: str
    error: str | None = None  # one of `episodes.ERRORS`
    done: bool = False


class Outcome(NamedTuple):
    reward: float | None
    instance: Snapshot | None


def failure(kind: str, message: str) -> Result:
    return Result(str({"error": message}), kind)  # as TRL writes it


def use(setup: Setup, method: Callable[..., Any], *arguments: Any) -> Any:
    """Call a method of this process's toolbox."""
    return method(_toolbox(setup), *arguments)


class Toolbox:
    """It serves one rollout after another. As in TRL, an instance is made once and reset for each."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.loop, self.connections = setup, asyncio.Runner(), ExitStack()
        self.functions = [code.load() for code in setup.functions]
        self.user: Any = setup.user and setup.user.load()
        given = setup.factory.load() if setup.factory else {}
        self.factories: dict[str | None, Callable[[], Any]] = given if isinstance(given, dict) else {None: given}
        self.instances: dict[str | None, Any] = {}
        self.instance: Any = None
        self.openenv: OpenEnv | None = None

    def warm_up(self) -> None:
        """Making the toolbox has imported the user's code. This adds what else its forks would each import."""
        if self.setup.mcp:
            import mcp.client  # noqa: F401

    def describe(self) -> Description:
        """Nothing is called but a factory that is no class. The process is of no other use afterwards."""
        kinds = {name: each if inspect.isclass(each) else type(each()) for name, each in self.factories.items()}
        served = [tool for server in self._connect() for tool in server.tools()]
        self._disconnect()
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # else transformers takes seconds to import it
        methods = {name: [getattr(kind, each) for each in _tool_names(kind)] for name, kind in kinds.items()}
        python = {name: list(map(_schema_of, self.functions + own)) for name, own in (methods or {None: []}).items()}
        for tools in python.values():
            names = [tool["function"]["name"] for tool in tools + served]
            if twice := [name for name in names if names.count(name) > 1]:
                raise InputError(f"environment: two tools are named {twice[0]}. Rename one.")
        rewards = bool(self.setup.openenv) or any(hasattr(kind, "get_reward") for kind in kinds.values())
        return Description(python, served, rewards)

    def open(self, described: Description, row: dict[str, Any], seed: int) -> Opening:
        """`row` has the prompt and the other columns."""
        self._disconnect()
        chosen = None if None in described.python else row.get(CHOOSER)
        self.instance, self.columns = self._instance(chosen), {k: v for k, v in row.items() if k != "prompt"}
        code = filter(None, (*self.functions, self.user, type(self.instance)))
        _seed(seed, [self.instance, *map(inspect.getmodule, code)])
        methods = [getattr(self.instance, name) for name in _tool_names(type(self.instance))] if self.factories else []
        self.tools: dict[str, Callable[..., Any]] = {each.__name__: each for each in self.functions + methods}
        schemas, observations = list(described.python[chosen]), []
        if self.factories:
            given = {key: value for key, value in row.items() if key != CHOOSER or None in self.factories}
            observations.append(self._reset(given))
        self.servers = self._connect()
        if self.openenv:
            observations.append(self.openenv.reset({"seed": seed} | self.columns))
        for server in self.servers:
            for schema in server.tools():
                self.tools[schema["function"]["name"]] = partial(_call_on, server, schema["function"]["name"])
                schemas.append(schema)
        return Opening(schemas, _encodable("".join(observations)))

    def call(self, name: str, arguments: dict[str, Any]) -> Result:
        if name not in self.tools:
            return failure("unknown", f"Tool {name} not found.")
        processes = psutil.pids()
        try:
            result = Result(str(self._awaited(self.tools[name](**arguments))))
        except KeyboardInterrupt:  # it has timed out
            _kill_processes_since(processes)
            raise
        except TransientError:
            raise
        except Exception as error:
            result = failure("exception", str(error))
        return Result(_encodable(clipped(result.text, self.setup.max_result)), result.error, self._is_done)

    def reply(self, messages: Messages) -> str | None:
        reply = self._awaited(self.user(messages, **_accepted(self.user, self.columns)))
        reply = reply.get("content") if isinstance(reply, dict) else reply
        if not isinstance(reply, str | None):
            raise InputError(f"environment.user must return text or None, but gave a {type(reply).__name__}.")
        return reply and _encodable(clipped(reply, self.setup.max_result))

    def require_servers(self) -> None:
        for server in self.servers:
            server.require_alive()

    def close(self) -> Outcome:
        self._disconnect()
        rewards = [self.openenv.reward] if self.openenv else []
        if hasattr(self.instance, "get_reward"):
            rewards.append(self._awaited(self.instance.get_reward()))
        snapshot = self.setup.factory and Snapshot.of(self.setup.factory, self.instance)
        given = list(map(_as_reward, (reward for reward in rewards if reward is not None)))
        return Outcome(sum(given) if given else None, snapshot)

    @property
    def _is_done(self) -> bool:
        done = getattr(self.instance, "done", False)
        return bool(done and not callable(done)) or bool(self.openenv and self.openenv.done)

    def _instance(self, name: str | None) -> Any:
        if not self.factories:
            return None
        if name not in self.factories:
            names = ", ".join(map(str, self.factories))
            raise InputError(f"A prompt's column `{CHOOSER}` holds {name!r}. It must name one of {names}.")
        if name not in self.instances:
            self.instances[name] = self.factories[name]()
            atexit.register(self._let_go)
        return self.instances[name]

    def _reset(self, row: dict[str, Any]) -> str:
        observation = self._awaited(self.instance.reset(**_accepted(self.instance.reset, row)))
        if not isinstance(observation, str | None):
            raise InputError(f"The environment's reset must return text or None, but gave {observation!r:.200}.")
        return observation or ""

    def _connect(self) -> list[Mcp | OpenEnv]:
        self.openenv = OpenEnv(self.setup.openenv, self.connections) if self.setup.openenv else None
        return [*(Mcp(url, self.connections) for url in self.setup.mcp), *filter(None, [self.openenv])]

    def _let_go(self) -> None:
        """Have the instances clean up, as of their temporary folders."""
        self.instances, self.instance, self.tools = {}, None, {}
        gc.collect()

    def _disconnect(self) -> None:
        with suppress(Exception):  # a connection that has failed says so again
            self.connections.close()

    def _awaited(self, value: Any) -> Any:
        return self.loop.run(value) if asyncio.iscoroutine(value) else value


_toolbox = cache(Toolbox)


def _tool_names(kind: type) -> list[str]:
    names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")]
    if "reset" not in names:
        raise InputError(f"environment.factory: {kind.__name__} has no method reset(self, **row). Add one.")
    return [name for name in names if name not in ("reset", "get_reward")]


def _schema_of(function: Callable[..., Any]) -> Schema:
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"  # it would miss torch
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise InputError(
            f"{getattr(function, '__qualname__', function)} cannot be a tool: {error}. "
            "A tool is a function with type hints, and a docstring that describes each argument under `Args:`."
        ) from None


def _call_on(server: Mcp | OpenEnv, name: str, /, **arguments: Any) -> str:
    return server.call(name, arguments)


def _accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}


def _seed(seed: int, owners: list[Any]) -> None:
    """Seed the global generators, and these objects' own. A group then draws one task, and again on resuming."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    for value in (value for owner in owners for value in getattr(owner, "__dict__", {}).values()):
        if isinstance(value, random.Random):
            value.seed(seed)
        elif numpy and isinstance(value, numpy.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(seed).state


def _kill_processes_since(earlier: list[int]) -> None:
    for pid in set(psutil.pids()).difference(earlier):
        with suppress(OSError):
            if os.getpgid(pid) == os.getpid():
                os.kill(pid, signal.SIGKILL)


def _as_reward(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not math.isinf(reward := float(value)):
            return reward
    raise InputError(f"The environment's reward must be a finite number or None, but it is {value!r:.200}.")


def _encodable(text: str) -> str:
    """A tokenizer refuses half a surrogate pair."""
    return text.encode(errors="replace").decode()
