"""Wait for a coroutine from synchronous code."""

import asyncio
import threading
from collections.abc import Awaitable
from functools import cache
from types import TracebackType
from typing import Any, TypeVar

T = TypeVar("T")


def wait_for(awaitable: Awaitable[T]) -> T:
    """Run it on one lasting loop, as TRL does. Async clients then outlive a call, and a notebook's loop is no bar."""

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await awaitable, None
        except BaseException as error:  # SystemExit would end the loop
            return None, error

    future = asyncio.run_coroutine_threadsafe(outcome(), _loop())
    try:
        value, error = future.result()
    except BaseException as interruption:
        if frame := getattr(awaitable, "cr_frame", None):  # show the line at which the coroutine was waiting
            interruption.__traceback__ = TracebackType(None, frame, frame.f_lasti, frame.f_lineno)
        future.cancel()
        _loop.cache_clear()  # the coroutine may be blocking its thread
        raise
    if error:
        raise error
    return value


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
