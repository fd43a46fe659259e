"""Retry passing faults, explain the others, and leave a record of both."""

import errno
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from trimtab.errors import EXPLAINED, PassingFault, Stopped, TrimtabError
from trimtab.orchestration.execution import Execution
from trimtab.redaction import redacted

log = logging.getLogger(__name__)

T = TypeVar("T")

NEW_OUTAGE_SECONDS = 600  # a fault after this much work is not the last one going on


def patiently(work: Callable[[], T]) -> T:
    """KFP cannot tell a passing fault by its exit status, so each step first retries such faults itself."""
    deadline, pause = None, 1.0
    while True:
        began = time.monotonic()
        try:
            return work()
        except PassingFault as fault:
            if time.monotonic() - began > NEW_OUTAGE_SECONDS:
                deadline, pause = None, 1.0
            deadline = deadline or time.monotonic() + float(os.environ.get("TRIMTAB_RETRY_SECONDS", 60))
            if time.monotonic() >= deadline:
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


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """torch and safetensors raise errors of their own for these, known only by their words."""
    try:
        yield
    except TrimtabError:
        raise
    except Exception as error:
        words = str(error).lower()
        if isinstance(error, MemoryError) or "out of memory" in words or "can't allocate memory" in words:
            raise TrimtabError(
                "Out of memory. Lower micro_batch_tokens (under reward or policy), generation.batch_size or "
                "data.max_length, set gradient_checkpointing or lora_rank, or give the stage more memory."
            ) from error
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "no space left" in words:
            raise TrimtabError(
                "The disk is full. Free some space (`trimtab gc` finds old artifacts), or point TMPDIR "
                "at a larger disk."
            ) from error
        raise
