"""Carry the first failure among a group's processes to the process that launched them.

They meet in a folder: a temporary one on one node, and one in the store on several.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from trimtab.errors import BY_EXIT_STATUS, EXPLAINED, Stopped, TrimtabError, explaining_exhaustion
from trimtab.redaction import redacted
from trimtab.store.storage import storage_for
from trimtab.versions import from_json, to_json

FAILURE = "failure.json"


class ProcessLost(TrimtabError):
    """A process of the group ended without a word, or cannot be reached."""


@contextmanager
def reporting_failure(folder: str) -> Iterator[None]:
    """Only the first failure is kept, since the other processes then fail for want of this one."""
    try:
        with explaining_exhaustion():
            yield
    except (Exception, Stopped) as error:
        explained, lost = isinstance(error, EXPLAINED), _is_lost_connection(error)
        message = redacted(str(error) if explained else repr(error))
        record = to_json({"status": getattr(error, "exit_status", 1), "message": message, "lost": lost})
        is_first = storage_for(folder).write(f"{folder}/{FAILURE}", record, only_if_new=True)
        if is_first and not (explained or lost):
            raise  # for its traceback
        raise SystemExit(1) from None


def first_failure(folder: str) -> BaseException | None:
    if not (stored := storage_for(folder).read(f"{folder}/{FAILURE}")):
        return None
    record = from_json(stored, f"{folder}/{FAILURE}")
    if record["lost"]:
        return ProcessLost(f"A training process lost its connection to another: {record['message']}")
    return BY_EXIT_STATUS[record["status"]](record["message"])


def _is_lost_connection(error: BaseException) -> bool:
    """NCCL and the rendezvous raise a DistError. Gloo raises a plain RuntimeError, which names its source file."""
    from torch.distributed import DistError

    return isinstance(error, DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))
