"""Explain a fault in a user's code."""

import traceback
from pathlib import Path

from trimtab.errors import Stopped
from trimtab.scorers.timeouts import TimedOut

STOPS = (Stopped, KeyboardInterrupt)  # all else that a user's code raises is its own fault
FRAMES_SHOWN = 12


def describe(error: BaseException) -> str:
    if isinstance(error, TimedOut):
        return "ran out of time"
    return f"called exit({error.code!r})" if isinstance(error, SystemExit) else f"raised {error!r:.1000}"


def users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Return the traceback without this package's own frames."""
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]


def traceback_of(error: BaseException) -> str:
    """Return the lines to end a message with. The first frames are kept, since they lie in the user's file."""
    lines = traceback.format_list(users_frames(error)[:FRAMES_SHOWN])
    return "\n" + "".join(lines).rstrip() if lines else ""


def values_in_use(error: BaseException) -> list[object]:
    """Return the local variables of the user's frames, innermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if Path(frame.f_code.co_filename).parent != Path(__file__).parent]
    return [value for frame in reversed(own) for value in frame.f_locals.values()]
