"""Register the policy, and make it the champion if it passes the gate."""

from trimtab.gate.promotion import promote
from trimtab.stages.job import Job, Results


def run(job: Job) -> Results:
    result = promote(job)
    job.reasons += result.reasons
    return result.metrics
