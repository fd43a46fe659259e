"""Keep the run's status true around one attempt at a step, which the engine may stop, retry or terminate."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trimtab.errors import Stopped, TrimtabError, explaining_exhaustion
from trimtab.runtime.execution import Execution
from trimtab.runtime.faults import Failure
from trimtab.runtime.finish import conclude
from trimtab.runtime.outcome import read_outcome
from trimtab.tracking.server import explained

log = logging.getLogger(__name__)

POD_STOPPED = "Its pod was told to stop: the run was terminated, or the pod was evicted, deleted or out of time."


@contextmanager
def attempting(execution: Execution, step: str) -> Iterator[None]:
    try:
        with explaining_exhaustion():
            yield
    except (Exception, Stopped) as error:
        with suppress(TrimtabError, OSError):  # the store may be the very thing that failed
            _record(execution, Failure.of(step, error))
        raise


def reopen(execution: Execution) -> None:
    """Forget how an earlier attempt ended, now that the engine tries again."""
    execution.erase("failure")
    if not execution.read("outcome"):
        return
    execution.mark_open()
    execution.erase("outcome")
    try:
        with explained(execution.given.tracking_uri):
            execution.open_run().reopen()
    except TrimtabError as fault:
        log.warning("MLflow shows an earlier attempt's status until this run ends. %s", fault)


def _record(execution: Execution, failure: Failure) -> None:
    if failure.exit_status != Stopped.exit_status or execution.is_local:
        execution.write("failure", failure._asdict())
        return
    # A terminated workflow gets no exit handler, so the pod closes the run itself. A retry opens it again.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Argo and the kubelet may each send one
    execution.write("failure", failure._replace(message=f"{POD_STOPPED} {failure.message}")._asdict())
    conclude(execution, read_outcome(execution), wait=False)
