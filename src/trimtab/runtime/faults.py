"""Retry transient errors, and describe the others."""

import logging
import os
import time
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

from trimtab.errors import EXPLAINED, TransientError
from trimtab.redaction import redacted

log = logging.getLogger(__name__)

T = TypeVar("T")

NEW_OUTAGE_SECONDS = 600  # a fault after this much work is not the last one going on


class Failure(NamedTuple):
    step: str
    message: str
    exit_status: int

    @classmethod
    def of(cls, step: str, error: BaseException) -> Self:
        message = str(error) if isinstance(error, EXPLAINED) else repr(error)
        return cls(step, redacted(message), getattr(error, "exit_status", 1))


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
