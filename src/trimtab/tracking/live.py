"""Send a stage's curves to MLflow as they grow, from a thread, so that an outage cannot slow training."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from trimtab.redaction import redacted
from trimtab.tracking.history import History
from trimtab.tracking.run import Run
from trimtab.tracking.server import import_mlflow

log = logging.getLogger(__name__)

SECONDS_BETWEEN_UPLOADS = 5.0
SECONDS_TO_FLUSH = 5.0


@contextmanager
def following(history: History, prefix: str, open_run: Callable[[], Run]) -> Iterator[None]:
    import_mlflow()  # here, so that two threads do not import at once
    done = threading.Event()
    thread = threading.Thread(target=_follow, args=(history, prefix, open_run, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(SECONDS_TO_FLUSH)  # what is left arrives from the store when the run ends


def _follow(history: History, prefix: str, open_run: Callable[[], Run], done: threading.Event) -> None:
    run, sent, warned, last_round = None, 0, False, False
    psutil.cpu_percent()  # it measures from the previous call
    while not last_round:
        last_round = done.wait(SECONDS_BETWEEN_UPLOADS)
        try:
            run = run or open_run()
            points = history.points[sent:]
            run.log_points({prefix: points})
            sent += len(points)
            run.log_points({"system": [_system_point(run.info.start_time / 1000)]})
        except Exception as error:
            if not warned:
                log.warning("MLflow is not taking metrics; they will follow. %s", redacted(str(error))[:200])
            warned = True


def _system_point(began: float) -> dict[str, Any]:
    values = {
        "cpu_utilization_percentage": psutil.cpu_percent(),
        "system_memory_usage_megabytes": psutil.virtual_memory().used / 1e6,
        "process_memory_usage_megabytes": psutil.Process().memory_info().rss / 1e6,
    }
    cuda = sys.modules.get("torch.cuda")
    if cuda and hasattr(cuda, "memory_reserved") and cuda.is_initialized():
        values["gpu_0_memory_usage_megabytes"] = cuda.memory_reserved() / 1e6
    return {"step": int(time.time() - began), "time": time.time(), "values": values}
