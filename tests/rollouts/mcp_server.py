"""An MCP server, by the official package. Run it with a port."""

import os
import sys

import anyio
from mcp.server.mcpserver import MCPServer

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


server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
