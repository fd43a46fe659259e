"""Train on several pods. The step's own pod is node 0, and starts the others as a Kubernetes Job.

The nodes share no disk. The task and the first failure pass through a folder in the store, as the checkpoints do.
When a node is lost, node 0 starts the whole group again, which goes on from its last checkpoint.
"""

import importlib
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from trimtab.config.platform import Platform
from trimtab.distributed.launch import (
    Node,
    ProcessLost,
    first_failure,
    launch,
    read_task,
    reporting_failure,
    require_gpus,
    write_task,
)
from trimtab.errors import Stopped, TrimtabError
from trimtab.runtime import pod_environment
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import retry_transient
from trimtab.stages.catalog import STAGES
from trimtab.store.artifacts import Manifest
from trimtab.store.hashing import digest

if TYPE_CHECKING:
    from trimtab.runtime.node_job import NodeJob

log = logging.getLogger(__name__)

FIRST_PORT = 29500  # each restart takes the next, so that no pod of an earlier group can join
SECONDS_BETWEEN_POLLS = 2
SECONDS_TO_END = 30  # for ranks to end by themselves once their peers are gone
SECONDS_TO_SPARE = 300  # for node 0 to open its port once all nodes are ready


def nodes_of(step: str, platform: Platform) -> int:
    """Return how many pods work on a step. Only training is spread over several."""
    return platform.nodes_for(step) if step in STAGES and STAGES[step].gpus == "all" else 1


def lead_nodes(execution: Execution, draft: Manifest, platform: Platform, processes: int, task: Record) -> None:
    """Make the artifact as node 0, with `processes` on each node."""
    from trimtab.runtime.node_job import NodeJob  # the Kubernetes client is slow to import

    job = NodeJob.in_cluster(f"trimtab-{draft.stage}-{digest(execution.name)[:10]}")
    patience = platform.pending_timeout_for(draft.stage)
    for restarts in range(platform.retries + 1):
        node = Node(0, nodes_of(draft.stage, platform), job.pod["status.podIP"], FIRST_PORT + restarts)
        folder = f"{execution.folder}/nodes-{uuid.uuid4().hex[:12]}"
        write_task(folder, task | {"node": node._asdict(), "processes": processes, "patience": patience})
        try:
            with job.running(folder):
                _wait_until_ready(job, node.nodes - 1, patience, folder)
                with _killing_ranks_if(job.is_lost):
                    return launch(processes, folder, node)
        except ProcessLost as lost:
            if execution.store.find(draft.stage, draft.key):
                return None
            log.warning("A node was lost in attempt %d of %d. %s", restarts + 1, platform.retries + 1, lost)
        finally:
            with suppress(TrimtabError):
                execution.store.storage.delete(folder)
    raise TrimtabError(
        f"A node was lost in each of {platform.retries + 1} attempts. See `kubectl get events` for {job.name}. "
        f"Raise platform.stages.{draft.stage}.memory if its pods ran out of it, or else platform.retries."
    )


def join_nodes(folder: str, rank: int, ready: Path) -> None:
    """Work on the folder's task as one of the other nodes. The file `ready` tells Kubernetes that it can begin."""
    task = retry_transient(lambda: read_task(folder))
    node = Node(**task["node"] | {"rank": rank})
    with reporting_failure(folder):
        require_gpus(int(os.environ.get(pod_environment.GPUS, 0)))
    # torchrun cannot be interrupted while it waits for other nodes, so all that takes time comes before it.
    importlib.import_module("torch.distributed.run")
    ready.touch()
    if not _wait(lambda: _answers(node), task["patience"] + SECONDS_TO_SPARE):
        raise TrimtabError("Node 0 never answered. Check that the network lets the nodes' pods reach each other.")
    with _killing_ranks_if(lambda: not _answers(node)):
        launch(task["processes"], folder, node)


def _wait_until_ready(job: "NodeJob", others: int, patience: int, folder: str) -> None:
    def are_ready() -> bool:
        if (status := retry_transient(job.status)).failed:
            failure = first_failure(folder)
            raise failure if failure and not isinstance(failure, Stopped) else ProcessLost("Its pod ended too soon.")
        return status.ready == others

    log.info("Waiting for %d more node(s), in the Job %s.", others, job.name)
    if not _wait(are_ready, patience):
        raise TrimtabError(
            f"The other nodes did not start within platform.pending_timeout. See `kubectl get events` for {job.name}. "
            "Check that the cluster and the namespace's quota have room for platform.nodes such pods."
        )


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(SECONDS_BETWEEN_POLLS)
    return met


def _answers(node: Node) -> bool:
    with suppress(OSError), socket.create_connection((node.address, node.port), timeout=10):
        return True
    return False


@contextmanager
def _killing_ranks_if(peers_are_gone: Callable[[], bool]) -> Iterator[None]:
    """Kill this node's processes once their peers stay gone. For a computer that falls silent they would wait hours."""
    ended = threading.Event()

    def watch() -> None:
        last_seen = time.monotonic()
        while not ended.wait(SECONDS_BETWEEN_POLLS):
            if not peers_are_gone():
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > SECONDS_TO_END:
                for child in psutil.Process().children():
                    with suppress(psutil.NoSuchProcess):
                        child.kill()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
