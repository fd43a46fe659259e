"""Run a training stage in several processes under torchrun, and learn how it ended."""

import json
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trimtab.errors import (
    BY_EXIT_STATUS,
    EXPLAINED,
    STOP_SIGNALS,
    InputError,
    Stopped,
    TrimtabError,
    explaining_exhaustion,
)

TASK, FAILURE = "task.json", "failure.json"
SECONDS_TO_STOP = 600  # torchrun's and Kubernetes' own 30 are too few for a step and a large checkpoint


def require_gpus(given: int) -> None:
    """Fail if torch cannot use the GPUs that a pod was given. It would train on the CPU while it holds them."""
    import torch

    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the second is from a build without CUDA
        raise InputError(
            f"This pod was given {given} GPU(s), and torch {torch.__version__} cannot use them: {error} "
            "Use the image's cuda target, on nodes whose driver is new enough for it."
        ) from error


def launch(processes: int, task: dict[str, Any]) -> None:
    """Each process runs `trimtab step worker`. Raises what the first of them to fail raised."""
    import torch
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    if 0 < (gpus := torch.cuda.device_count()) < processes:
        raise InputError(f"{processes} processes need a GPU each, and there are {gpus}. Ask for fewer.")
    with tempfile.TemporaryDirectory() as name, _containing_torchrun():
        folder = Path(name)
        (folder / TASK).write_text(json.dumps(task))
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // processes)))
        os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SECONDS_TO_STOP))
        if sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # they share a host, whose name may not resolve
        try:
            torchrun(
                [
                    f"--nproc-per-node={processes}",
                    *meeting,
                    f"--log-dir={name}",
                    "-m",
                    "trimtab",
                    "step",
                    "worker",
                    name,
                ]
            )
        except SignalException:
            raise _failure(folder) or Stopped("Told to stop. Run the same command to go on.") from None
        except ChildFailedError:
            lost = TrimtabError("A training process was killed, perhaps for its memory. Run the same command to go on.")
            raise _failure(folder) or lost from None


@contextmanager
def reporting_failure(folder: Path) -> Iterator[None]:
    """Only the first failure is kept, since the other processes then fail for want of this one."""
    try:
        with explaining_exhaustion():
            yield
    except (Exception, Stopped) as error:
        explained = isinstance(error, EXPLAINED)
        with suppress(FileExistsError), (folder / FAILURE).open("x") as file:
            json.dump([getattr(error, "exit_status", 1), str(error) if explained else repr(error)], file)
            if not explained:
                raise  # for its traceback
        raise SystemExit(1) from None


def _failure(folder: Path) -> BaseException | None:
    if not (folder / FAILURE).exists():
        return None
    status, message = json.loads((folder / FAILURE).read_bytes())
    return BY_EXIT_STATUS[status](message)


@contextmanager
def _containing_torchrun() -> Iterator[None]:
    """It takes over the environment and the signals, which later stages in this process need back."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    environment = dict(os.environ)
    handlers = {kind: signal.getsignal(kind) for kind in (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT)}
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
        for kind, handler in handlers.items():
            signal.signal(kind, handler)
