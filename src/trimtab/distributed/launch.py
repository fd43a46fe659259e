"""Run a training stage in several processes under torchrun, and learn how it ended."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from trimtab.errors import BY_EXIT_STATUS, EXPLAINED, InputError, Stopped, TrimtabError, explaining_exhaustion
from trimtab.redaction import redacted
from trimtab.signals import STOP_SIGNALS
from trimtab.store.storage import storage_for
from trimtab.versions import from_json, to_json

TASK = "task.json"
SECONDS_TO_STOP = 600  # torchrun's and Kubernetes' own 30 are too few for a step and a large checkpoint
SECONDS_TO_MEET = 120  # for nodes that are all ready

FAILURE = "failure.json"


class Node(NamedTuple):
    """A computer's place in a group of several. They meet at the address and port of node 0."""

    rank: int
    nodes: int
    address: str
    port: int


def require_gpus(given: int) -> None:
    """Fail if torch cannot use the GPUs that a pod was given. It would train on the CPU while it holds them."""
    if not given:
        return
    import torch

    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the second is from a build without CUDA
        raise InputError(
            f"This pod was given {given} GPU(s), and torch {torch.__version__} cannot use them: {error} "
            "Use the image's cuda target, on nodes whose driver is new enough for it."
        ) from error


def write_task(folder: str, task: dict[str, Any]) -> None:
    storage_for(folder).write(f"{folder}/{TASK}", to_json(task))


def read_task(folder: str) -> dict[str, Any]:
    return from_json(storage_for(folder).read(f"{folder}/{TASK}") or b"", f"{folder}/{TASK}")


def launch(processes: int, folder: str, node: Node | None = None) -> None:
    """Run `trimtab step rank` on the folder's task in each process. Raise what the first of them to fail raised."""
    import torch
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    if 0 < (gpus := torch.cuda.device_count()) < processes:
        raise InputError(f"{processes} processes need a GPU each, and there are {gpus}. Ask for fewer.")
    with tempfile.TemporaryDirectory() as logs, _containing_torchrun():
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // processes)))
        os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SECONDS_TO_STOP))
        if sys.platform == "linux" and not node:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # they share a host, whose name may not resolve
        options = [f"--nproc-per-node={processes}", f"--log-dir={logs}", *_rendezvous(node)]
        try:
            torchrun([*options, "-m", "trimtab", "step", "rank", folder])
        except SignalException:
            failure, stopped = first_failure(folder), Stopped("Told to stop. Run the same command to go on.")
            raise stopped if not failure or isinstance(failure, ProcessLost) else failure from None
        except (ChildFailedError, torch.distributed.DistError):
            killed = ProcessLost(
                "A training process was killed, perhaps for its memory. Run the same command to go on."
            )
            failure = first_failure(folder) or killed
            if node and isinstance(failure, Stopped):  # the signal went to another node
                raise ProcessLost("Another node's pod was told to stop.") from None
            raise failure from None


def _rendezvous(node: Node | None) -> list[str]:
    if not node:
        return ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # A static one puts rank 0 on node 0, whose log is the one that the engine shows.
    place = [f"--nnodes={node.nodes}", f"--node-rank={node.rank}"]
    return [
        *place,
        f"--master-addr={node.address}",
        f"--master-port={node.port}",
        f"--rdzv-conf=timeout={SECONDS_TO_MEET}",
    ]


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
