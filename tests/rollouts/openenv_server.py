"""An OpenEnv server, by its own package. Its arguments are a port, the most sessions, and `tools` or `step`."""

import os
import sys
import time

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Move(Action):
    """Try a door."""

    door: str


class Seen(Observation):
    text: str


class Doors(Environment):
    SUPPORTS_CONCURRENT_SESSIONS, state = True, State()

    def reset(self, seed=None, colour="red"):
        self.colour = colour
        return Seen(text=f" Find {colour}.")

    def step(self, action):
        if action.door == "trap":
            os._exit(1)
        time.sleep(3 * (action.door == "stuck"))
        found = action.door == self.colour
        return Seen(text="Yes" if found else "No", reward=1.0 if found else -0.25, done=found)


class DoorTools(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS, state = True, State()

    def __init__(self):
        tools = FastMCP("doors")

        @tools.tool
        def look() -> str:
            """Look."""
            return self.colour

        @tools.tool
        def enter(door: str) -> str:
            """Enter."""
            self.opened = door
            return "Entered"

        super().__init__(tools)

    def reset(self, seed=None, colour="red"):
        self.colour, self.opened = colour, None
        return Observation()

    def step(self, action, **options):
        return self._paid(super().step(action, **options))

    async def step_async(self, action, **options):
        return self._paid(await super().step_async(action, **options))

    def _step_impl(self, action, **options):
        raise ValueError("Call a tool.")

    def _paid(self, seen):
        seen.done, seen.reward = bool(self.opened), float(self.opened == self.colour)
        return seen


port, sessions, kind = sys.argv[1:]
classes = (DoorTools, CallToolAction, CallToolObservation) if kind == "tools" else (Doors, Move, Seen)
uvicorn.run(create_fastapi_app(*classes, int(sessions)), host="127.0.0.1", port=int(port), log_level="warning")
