"""Retry transient errors, explain the others, and leave a record of both."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from trimtab.errors import EXPLAINED, Stopped, TransientError, TrimtabError, explaining_exhaustion
from trimtab.redaction import redacted
from trimtab.runtime.execution import Execution

log = logging.getLogger(__name__)

T = TypeVar("T")

NEW_OUTAGE_SECONDS = 600  # a fault after this much work is not the last one going on


def retry_transient(work: Callable[[], T]) -> T:
    """KFP cannot tell a transient error by its exit status, so each step first retries such faults itself."""
    deadline, pause = None, 1.0
    while True:
        began = time.monotonic()
        try:
            return work()
        except TransientError as fault:
            if fault.was_retried:
                raise
            if time.monotonic() - began > NEW_OUTAGE_SECONDS:
                deadline, pause = None, 1.0
            deadline = deadline or time.monotonic() + float(os.environ.get("TRIMTAB_RETRY_SECONDS", 60))
            if time.monotonic() >= deadline:
                fault.was_retried = True
                raise
            log.warning("Trying again in %.0f s. %s", pause, fault)
            time.sleep(pause)
            pause = min(2 * pause, 15)


@contextmanager
def recording_failure(execution: Execution, step: str) -> Iterator[None]:
    try:
        with explaining_exhaustion():
            yield
    except (Exception, Stopped) as error:
        message = str(error) if isinstance(error, EXPLAINED) else repr(error)
        failure = {"step": step, "message": redacted(message), "exit_status": getattr(error, "exit_status", 1)}
        with suppress(TrimtabError, OSError):  # the store may be the very thing that failed
            execution.write("failure", failure)
        raise
    execution.erase("failure")  # an earlier attempt's
