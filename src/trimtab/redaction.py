"""Keep credentials out of all that is printed or stored."""

import os
import re
from collections.abc import Mapping
from urllib.parse import quote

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
_named_in_configs: set[str] = set()
_LOGIN = re.compile(r"(?s)\s*([\w+]+://)([^/:]*:(?!\d+/).*|[^/]*)@([^@]*)")  # a password may hold a slash
_QUERY_SECRET = r"(?i)([?&]\w*(?:password|token|secret)=)"


def keep_secret(variable: str) -> str:
    """Have `redacted` mask this environment variable too."""
    _named_in_configs.add(variable)
    return variable


def with_login_encoded(uri: str) -> str:
    """Percent-encode a URI's secrets. A space or a # would end them early, for a client and for `redacted` alike."""
    if found := _LOGIN.fullmatch(uri):
        user, colon, password = found[2].partition(":")
        uri = f"{found[1]}{quote(user, safe='%')}{colon}{quote(password, safe='%')}@{found[3]}"
    return re.sub(rf"{_QUERY_SECRET}([^&]*)", lambda secret: secret[1] + re.sub(r"\s", "%20", secret[2]), uri)


def without_login(uri: str) -> str:
    """Remove `user:password@`, and a password or token in the query."""
    public = _without_logins(encoded := with_login_encoded(uri))
    return uri if public == encoded else public


def _without_logins(text: str) -> str:
    text = re.sub(r"(?<=://)(?:[^/\s:]*:(?!\d+/)\S*|[^/\s]*)@", "", text)
    return re.sub(rf"{_QUERY_SECRET}[^&\s]*", r"\1***", text)


def without_credentials(variables: Mapping[str, str]) -> dict[str, str]:
    """Return environment variables without those that reach the store, MLflow, the webhook or a scorer's server."""
    ours = ("AWS_", "MLFLOW_", "DATABRICKS_", "TRIMTAB_")
    return {
        name: value
        for name, value in variables.items()
        if "DISABLE" in name or not (name.startswith(ours) or name in _named_in_configs)
    }


def without_secrets(text: str) -> str:
    """Mask the credentials that this process has, and change nothing else."""
    for secret in (os.environ.get(name, "").strip() for name in (*SECRETS, *_named_in_configs)):
        if len(secret) >= 6:  # masking a shorter one would garble the message, and so give it away
            text = text.replace(secret, "***")
    return text


def redacted(text: str) -> str:
    """For messages that quote other people's errors, which may quote anything."""
    return _without_logins(without_secrets(text))
