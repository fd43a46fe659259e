"""Post a run's outcome to its webhook."""

import json
import logging
import os
import urllib.request
from typing import Any

from trimtab.config.schema import Config
from trimtab.errors import TransientError, TrimtabError
from trimtab.runtime.faults import retry_transient

log = logging.getLogger(__name__)


def webhook_of(config: Config) -> str | None:
    return (config.platform and config.platform.webhook) or os.environ.get("TRIMTAB_WEBHOOK")


def notify(config: Config, outcome: dict[str, Any]) -> None:
    if not (webhook := webhook_of(config)):
        return
    body = json.dumps(outcome | {"text": f"{outcome['name']}: {outcome['verdict']}"}).encode()

    def post() -> None:
        try:
            request = urllib.request.Request(webhook, body, {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=20).close()
        except Exception as error:
            status = getattr(error, "code", None)
            kind = TransientError if isinstance(error, OSError) and (status or 500) >= 500 else TrimtabError
            # The error's own words may hold the URL, which is a secret.
            raise kind(f"The webhook failed with {status or type(error).__name__}.") from None

    try:
        retry_transient(post)
    except TrimtabError as fault:
        log.warning("%s The run's outcome is not affected.", fault)
