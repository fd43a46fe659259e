"""The failures that trimtab can explain. Each carries the exit status that tells automation what to do."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class TrimtabError(Exception):
    exit_status = 1


class InputError(TrimtabError):
    """Bad config, data or model files. Trying again will not help."""

    exit_status = 2


class TransientError(TrimtabError):
    """A server did not answer. Trying again may help."""

    exit_status = 75
    was_retried = False  # set once a wait for it has run out, so that no outer loop waits again


class Stopped(BaseException):
    """The process was told to stop. Training raises it only once its checkpoint is stored.

    A signal raises it anywhere, so like KeyboardInterrupt it must pass the handlers that mend other errors.
    """

    exit_status = 143


EXPLAINED = (TrimtabError, Stopped)
BY_EXIT_STATUS = {kind.exit_status: kind for kind in (TrimtabError, InputError, TransientError, Stopped)}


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
