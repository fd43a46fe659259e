"""An MCP server, by the official package. Run it with a port."""

import os
import sys

import anyio
import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import PlainTextResponse

server = MCPServer("test", log_level="CRITICAL")


@server.tool()
def look() -> str:
    """Look."""
    return "red"


@server.tool()
async def enter(door: str) -> str:
    """Enter."""
    if door == "stuck":
        await anyio.sleep(600)
    if door == "trap":
        os._exit(1)
    if door == "wall":
        raise ValueError("That is a wall.")
    return f"Entered {door}"


@server.tool()
def busy() -> str:
    """Wait."""
    return "The proxy refuses this call."


async def behind_a_proxy(scope, receive, send, app=server.streamable_http_app()):  # noqa: B008
    if (b"mcp-name", b"busy") in scope.get("headers", ()):
        return await PlainTextResponse("Busy", 503)(scope, receive, send)
    await app(scope, receive, send)


uvicorn.run(behind_a_proxy, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical", interface="asgi3")
