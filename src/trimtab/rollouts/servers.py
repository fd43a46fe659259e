"""MCP servers as sources of tools, and OpenEnv servers as environments. Each rollout has a connection of its own."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.request import urlopen

from trimtab.data.content import Schema
from trimtab.errors import InputError, TransientError, TrimtabError

HTTP_FAULTS = ("Server returned", "Not Found", "Session terminated")
STEP = "step"  # the one tool of an OpenEnv server that lists none


class ToolError(Exception):
    """The server answered that a call failed."""


class ServerFull(TransientError):
    """An OpenEnv server has all the sessions that it allows. The argument is their number."""

    def __str__(self) -> str:
        return f"The OpenEnv server is full: other clients hold some of its {self.args[0]} sessions."


class Mcp:
    def __init__(self, url: str, stack: ExitStack) -> None:
        from anyio.from_thread import start_blocking_portal
        from mcp import Client

        logging.getLogger("mcp").setLevel(logging.CRITICAL)  # each fault is raised too
        self.url, self.portal = url, stack.enter_context(start_blocking_portal())
        with _reaching(url):
            self.client = stack.enter_context(self.portal.wrap_async_context_manager(Client(url)))

    def tools(self) -> list[Schema]:
        tools, cursor = [], None
        with _reaching(self.url):
            while True:
                page = self._wait(self.client.list_tools(cursor=cursor, cache_mode="bypass"))
                tools += [_schema(each.name, each.description, each.input_schema) for each in page.tools]
                if not (cursor := page.next_cursor):
                    return tools

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED

        with _reaching(self.url):
            try:
                result = self._wait(self.client.call_tool(name, arguments))
            except MCPError as error:
                # The client makes these up itself, for a broken connection and for a status such as 503 or 404.
                if error.code == CONNECTION_CLOSED or error.message.startswith(HTTP_FAULTS):
                    raise
                raise ToolError(error.message) from None
        text = "\n".join(getattr(block, "text", f"[{block.type}]") for block in result.content)
        if result.is_error:
            raise ToolError(text)
        return text or json.dumps(result.structured_content, ensure_ascii=False)

    def require_alive(self) -> None:
        self.tools()

    def _wait(self, coroutine: Any) -> Any:
        future = self.portal.start_task_soon(lambda: coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # if a timeout has interrupted the wait


class OpenEnv:
    """It speaks the protocol itself, since OpenEnv's package brings a web framework and a user interface with it."""

    def __init__(self, url: str, stack: ExitStack) -> None:
        from websockets.sync.client import connect

        self.url, self.reward, self.done, self.owed = url, 0.0, False, 0
        self.root = re.sub(r"^http", "ws", url.rstrip("/").removesuffix("/ws"))
        with _reaching(url):
            self.socket = stack.enter_context(connect(f"{self.root}/ws", max_size=None))
        stack.callback(self._leave)

    def reset(self, row: dict[str, Any]) -> str:
        try:
            return _as_text(self._request("reset", row))
        except ToolError as error:
            raise InputError(f"The OpenEnv server {self.url} could not reset: {error}. Check the columns.") from None

    def tools(self) -> list[Schema]:
        reply = self._exchange("mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
        self.listed = (reply.get("result") or {}).get("tools") or []
        if self.listed:
            return [_schema(each["name"], each.get("description"), each["inputSchema"]) for each in self.listed]
        with _reaching(self.url), urlopen(f"http{self.root.removeprefix('ws')}/schema") as response:
            action = json.load(response)["action"]
        action["properties"].pop("metadata", None)  # every action has it, for the client's own use
        parameters = {key: action[key] for key in ("type", "properties", "required", "$defs") if key in action}
        return [_schema(STEP, action.get("description", "Act in the environment."), parameters)]

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        if not self.listed:
            return _as_text(self._request("step", arguments))
        seen = self._request("step", {"type": "call_tool", "tool_name": name, "arguments": arguments})
        if seen.get("error"):
            raise ToolError(seen["error"]["message"])
        result = seen.get("result")
        return _as_text(result.get("data", result) if isinstance(result, dict) else result)

    def require_alive(self) -> None:
        with _reaching(self.url):
            self.socket.ping(ack_on_close=False).wait()

    def _request(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        reply = self._exchange(kind, data)
        if "observation" not in reply:
            raise ToolError("; ".join([reply["message"], *map(_complaint, reply.get("errors", ()))]))
        return {name: value for name, value in reply["observation"].items() if name != "metadata"}

    def _exchange(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """A reply that a timeout left unread is taken first, with its reward."""
        from websockets import ConnectionClosed

        with _reaching(self.url):
            with suppress(ConnectionClosed):  # a full server closes at once, but first says why
                self.socket.send(json.dumps({"type": kind, "data": data}))
            self.owed += 1
            while self.owed:
                reply, self.owed = json.loads(self.socket.recv())["data"], self.owed - 1
                self.reward += (kind != "reset") * (reply.get("reward") or 0)
                self.done |= bool(reply.get("done"))
        if reply.get("code") == "CAPACITY_REACHED":
            raise ServerFull(reply["max_sessions"])
        if reply.get("code") in ("FACTORY_ERROR", "SESSION_ERROR"):
            raise TransientError(f"The OpenEnv server {self.url} has no session to give: {reply['message']}")
        return reply

    def _leave(self) -> None:
        """Wait for the server to close, which it does once the session's place is free for the next rollout."""
        with suppress(Exception):
            self.socket.send(json.dumps({"type": "close"}))
            if not self.owed:
                self.socket.recv()


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except (TrimtabError, ToolError):
        raise
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise TransientError(f"{url} does not answer ({error!r:.300}). Check that the server is up.") from None


def _schema(name: str, description: str | None, parameters: Schema) -> Schema:
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def _as_text(observation: Any) -> str:
    if isinstance(observation, dict) and len(observation) < 2:
        observation = next(iter(observation.values()), "")
    return observation if isinstance(observation, str) else json.dumps(observation, ensure_ascii=False)


def _complaint(error: dict[str, Any]) -> str:
    return f"{'.'.join(map(str, error['loc']))}: {error['msg']}"
