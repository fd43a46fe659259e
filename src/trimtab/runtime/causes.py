"""Name the cause of a failure that only Argo saw, from the list of failed nodes that it gives the exit handler."""

import base64
import json
import os
import re

from trimtab.config.platform import Platform
from trimtab.errors import Stopped
from trimtab.redaction import redacted
from trimtab.runtime import pod_environment
from trimtab.runtime.execution import Record
from trimtab.runtime.faults import Failure


def argo_failures() -> list[Record]:
    """Return the workflow's failed nodes, oldest first. Outside Argo's exit handler there are none."""
    if not (encoded := os.environ.get(pod_environment.FAILURES)):
        return []
    nodes = json.loads(base64.b64decode(encoded))
    nodes = json.loads(nodes) if isinstance(nodes, str) else nodes  # Argo quotes the JSON once more
    return sorted(nodes or [], key=lambda node: node["finishedAt"] or "")


def cause(step: str, own: Failure | None, nodes: list[Record], platform: Platform) -> Failure | None:
    """Return why `step` did not end. `own` is what its last pod recorded, which stands unless Argo knows better."""
    if any(node["message"].startswith(("workflow shutdown with strategy", "Stopped with strategy")) for node in nodes):
        return Failure(step, "The workflow was stopped by hand. The next run goes on from there.", Stopped.exit_status)
    for node in nodes:
        trial, _, tried = node["templateName"].partition("-")
        if trial in ("schedule", "pull") and node["displayName"] == node["templateName"] and tried == step:
            return Failure(step, _never_started(trial, step, platform), 1)

    attempts = [node["message"] for node in nodes if re.fullmatch(rf"{step}\(\d+\)", node["displayName"])]
    last = redacted(attempts[-1]) if attempts else ""
    if re.match(r"(\w+: )?OOMKilled", last):  # what follows the exit code is the step's own text
        remedy = f"Raise platform.stages.{step}.memory, or lower micro_batch_tokens or generation.batch_size."
        return Failure(step, f"Its pod ran out of memory (OOMKilled). {remedy}", 1)
    if "deadline" in last and (not own or own.exit_status == Stopped.exit_status):
        return Failure(step, f"It ran out of time. Raise platform.stages.{step}.timeout. Argo says: {last}", 1)
    return own or (Failure(step, f"Its pod failed. Argo says: {last}", 1) if last else None)


def _never_started(trial: str, step: str, platform: Platform) -> str:
    own = platform.stages.get(step)
    if trial == "pull":
        image = (own and own.image) or platform.image
        return (
            f"Its image {image} could not be pulled within platform.pending_timeout. "
            "Check the image's name and platform.image_pull_secrets."
        )
    return (
        "Its pod could not be scheduled within platform.pending_timeout. Check that a node and the namespace's quota "
        "have room for its gpus, cpu, memory and disk, and check its node_selector and tolerations."
    )
