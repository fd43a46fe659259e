"""The failures that trimtab can explain. Each carries the exit status that tells automation what to do."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class TrimtabError(Exception):
    exit_status = 1


class InputError(TrimtabError):
    """Bad config, data or model files. Trying again will not help."""

    exit_status = 2


class PassingFault(TrimtabError):
    """A server did not answer. Trying again may help."""

    exit_status = 75


class Stopped(BaseException):
    """The process was told to stop. Training raises it only once its checkpoint is stored.

    A signal raises it anywhere, so like KeyboardInterrupt it must pass the handlers that mend other errors.
    """

    exit_status = 143


EXPLAINED = (TrimtabError, Stopped)
