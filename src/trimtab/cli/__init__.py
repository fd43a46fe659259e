"""The `trimtab` command. Each subcommand imports what it needs, so that `--help` is quick."""

import io
import logging
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from trimtab.cli import local, sweep, models, compare, operating, cluster, components  # isort: skip (as in --help)
from trimtab.cli.app import app
from trimtab.cli.output import LogPrinter, console
from trimtab.errors import EXPLAINED, Stopped
from trimtab.redaction import redacted
from trimtab.runtime.pod_environment import reveal_hidden
from trimtab.signals import STOP_SIGNALS

__all__ = ["app", "cluster", "compare", "components", "local", "main", "models", "operating", "sweep"]

TERMINATION_LOG = Path("/dev/termination-log")  # in a pod; Argo and KFP show its text as the step's message
TORCH_ENVIRONMENT = {
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for torch's large tensors: about 15 % on a CPU
    # In bf16, a CPU keeps a kernel of about 0.5 MB for each shape of product, and few shapes outlast their step.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "512",
    "LRU_CACHE_CAPACITY": "512",
}
_ENVIRONMENT = TORCH_ENVIRONMENT | {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
}


def main() -> None:
    reveal_hidden()
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample may hold what the terminal cannot show
    logger = logging.getLogger("trimtab")
    logger.handlers, logger.propagate = [LogPrinter()], False
    logger.setLevel(logging.INFO)
    for kind in STOP_SIGNALS:
        signal.signal(kind, _stop)
    try:
        app(prog_name="trimtab")
    except EXPLAINED as error:
        _fail(f"Error: {error}", error.exit_status)
    except Exception:
        _fail(traceback.format_exc(), 1)


def _stop(*_: object) -> NoReturn:
    raise Stopped("Told to stop. Run the same command to go on from the last whole stage.")


def _fail(message: str, status: int) -> NoReturn:
    console.print(redacted(message), style="red", soft_wrap=True)
    with suppress(OSError), TERMINATION_LOG.open("r+", encoding="utf-8", errors="replace") as file:
        # The kubelet keeps about 4 kB for all of a pod's containers. A traceback's end says the most.
        file.write(redacted(message)[-1000:] if message.startswith("Traceback") else redacted(message)[:1000])
    sys.exit(status)
