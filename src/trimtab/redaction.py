"""Keep credentials out of all that is printed or stored."""

import os
import re

# What a cluster's Secret may hold. Pods get those that it has.
SECRETS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "HF_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "OPENAI_API_KEY",
    "TRIMTAB_SCORER_TOKEN",
    "TRIMTAB_WEBHOOK",
)


def without_login(text: str) -> str:
    """Remove `user:password@`, and a password or token in the query, from every URI."""
    text = re.sub(r"(?<=://)(?:[^/\s:]*:(?!\d+/)\S*|[^/\s]*)@", "", text)  # a password may hold a slash
    return re.sub(r"(?i)([?&]\w*(?:password|token|secret)=)[^&\s]*", r"\1***", text)


def redacted(text: str) -> str:
    """For messages that quote other people's errors, which may quote anything."""
    for secret in (os.environ.get(name, "").strip() for name in SECRETS):
        if len(secret) >= 6:  # masking a shorter one would garble the message, and so give it away
            text = text.replace(secret, "***")
    return without_login(text)
