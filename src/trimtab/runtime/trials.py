"""Enforce `platform.pending_timeout` under KFP: `start` runs a trial Job for each kind of pod that will follow."""

import json
import logging
import os
import time

from trimtab.errors import InputError, TrimtabError
from trimtab.runtime import pod_environment
from trimtab.runtime.execution import Execution
from trimtab.runtime.faults import retry_transient
from trimtab.runtime.outcome import never_started
from trimtab.store.hashing import digest

log = logging.getLogger(__name__)

SECONDS_BETWEEN_POLLS = 2


def run_trials(execution: Execution) -> None:
    if not (platform := execution.config.platform) or pod_environment.TRIALS not in os.environ:
        return
    from trimtab.runtime.job import Job  # Kubernetes' client is slow to import

    for name, manifest in json.loads(os.environ[pod_environment.TRIALS]).items():
        trial, _, step = name.partition("-")
        deadline = time.monotonic() + platform.pending_timeout_for(step)
        try:
            job = Job.in_cluster(f"trimtab-{name}-{digest(execution.name)[:8]}")
            with job.created(manifest):
                while not ((status := retry_transient(job.status)).succeeded or status.failed):
                    if time.monotonic() > deadline:
                        raise TrimtabError(f"{step} cannot start. {never_started(trial, step, platform)}")
                    time.sleep(SECONDS_BETWEEN_POLLS)
        except InputError as refusal:
            log.warning("platform.pending_timeout is not enforced. %s", refusal)
            return
