"""The Job of a stage's other nodes, as the pod that is node 0 runs it."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from trimtab.distributed.launch import SECONDS_TO_STOP
from trimtab.errors import InputError, TrimtabError
from trimtab.runtime import pod_environment
from trimtab.runtime.job import Job


class NodeJob(Job):
    failed_at: float | None = None
    has_succeeded = False

    @classmethod
    def in_cluster(cls, name: str) -> Self:
        if pod_environment.NODE_JOB not in os.environ:
            raise InputError("platform.nodes works only in a pipeline from `trimtab compile` or `submit`. Set it to 1.")
        return super().in_cluster(name)

    @contextmanager
    def running(self, folder: str) -> Iterator[None]:
        """Run the Job on the task in `folder`."""
        job = json.loads(os.environ[pod_environment.NODE_JOB])
        [container] = job["spec"]["template"]["spec"]["containers"]
        container["args"] = [folder.replace("$", "$$")]  # the kubelet would replace $(NAME)
        with self.created(job):
            self.failed_at, self.has_succeeded = None, False
            yield

    def is_lost(self) -> bool:
        """Return whether a node has failed, and the others have ended or had their time to store a checkpoint."""
        try:
            status = self.status()
        except TrimtabError:  # training needs no API server
            return False
        self.has_succeeded |= bool(status.succeeded)  # it may then be deleted while rank 0 still publishes
        if self.has_succeeded or not status.failed:
            return False
        self.failed_at = self.failed_at or time.monotonic()
        return not (status.active or status.terminating) or time.monotonic() - self.failed_at > SECONDS_TO_STOP
