"""Connect to MLflow, and explain its failures."""

import logging
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from trimtab.errors import InputError, TransientError, TrimtabError
from trimtab.redaction import redacted
from trimtab.store.storage import LocalStorage

log = logging.getLogger(__name__)

ARTIFACTS = "mlflow-artifacts"  # the folder beside a SQLite database
SECONDS_TO_TRANSFER = 3600
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# By default the client retries for minutes. trimtab retries where it can afford to.
_CLIENT_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    _TIMEOUT: "30",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


def import_mlflow() -> Any:
    for name, value in _CLIENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("alembic").setLevel(logging.WARNING)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    return mlflow


def connect(uri: str) -> Any:
    if is_absent(uri):
        _create_database(str(database_file(uri)))
    return import_mlflow().MlflowClient(uri, uri)


def _create_database(file: str) -> None:
    """Build it elsewhere, and put it in place whole. MLflow cannot open one whose creation was cut short."""
    with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch:
        draft = Path(scratch, "mlflow.db")
        import_mlflow().MlflowClient(f"sqlite:///{draft}").search_experiments()
        LocalStorage().write(file, draft.read_bytes(), only_if_new=True)


def artifacts_at(location: str, uri: str) -> Any:
    """Return MLflow's handle on a folder of artifacts. Unlike the client, it can delete them."""
    import_mlflow()
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(location, tracking_uri=uri)


def delete_artifacts(location: str, uri: str, path: str | None = None) -> None:
    """A copy of a SQLite database still names the original's folder, whose files are not the copy's to delete."""
    database, folder = database_file(uri), Path(unquote(location.removeprefix("file://")))
    roots = [parent.resolve() for parent in folder.parents if parent.name == ARTIFACTS and folder.is_absolute()]
    if database and roots and database.with_name(ARTIFACTS).resolve() not in roots:
        log.warning("%s lies beside another database than %s, so it was not deleted.", folder, database)
        return
    with explained(uri), long_transfer():
        artifacts_at(location, uri).delete_artifacts(path)


@contextmanager
def long_transfer() -> Iterator[None]:
    """Allow for a large file. A server that passes one on to S3 answers only once it is all there."""
    before = os.environ[_TIMEOUT]
    os.environ[_TIMEOUT] = str(max(int(before), SECONDS_TO_TRANSFER))
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = before


def server_lists(uri: str, run_id: str) -> list[str]:
    """Return the names of a run's artifacts as the server sees them. The client would look for itself."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request_safe

    endpoint = "/api/2.0/mlflow/artifacts/list"
    answer = http_request_safe(get_default_host_creds(uri), endpoint, "GET", params={"run_id": run_id})
    return [file["path"] for file in answer.json().get("files", [])]


def server_version(uri: str) -> str:
    """A database that is opened directly is served by this process's own MLflow."""
    if not uri.startswith(("http://", "https://")):
        return import_mlflow().__version__
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    answer = http_request(get_default_host_creds(uri), "/version", "GET")
    return answer.text.strip() if answer.ok and answer.text[:1].isdigit() else "0"


def database_file(uri: str) -> Path | None:
    return Path(uri.removeprefix("sqlite:///")) if uri.startswith("sqlite:///") else None


def is_absent(uri: str) -> bool:
    """Return whether the URI names a SQLite file that is not there, and that connecting would create."""
    return (database := database_file(uri)) is not None and not database.exists()


def has_code(error: Exception, *codes: str) -> bool:
    return getattr(error, "error_code", None) in codes


@contextmanager
def explained(uri: str) -> Iterator[None]:
    try:
        yield
    except TrimtabError:
        raise
    except Exception as error:
        if (database := database_file(uri)) and re.search(r"table \w+ already exists|duplicate column", str(error)):
            raise InputError(
                f"{database} is half made: a process was killed while it created or upgraded it. "
                "Move the file away, and run again."
            ) from None
        # An artifact's transfer raises the error of `requests` itself.
        status = getattr(getattr(error, "response", None), "status_code", 500)
        status = error.get_http_status_code() if hasattr(error, "get_http_status_code") else status
        detail = redacted(f"MLflow at {uri}"), redacted(str(error))[:300]
        if status == 413:
            raise InputError("{} refused a file for its size: {} Raise its proxy's limit.".format(*detail)) from None
        if 400 <= status < 500 and status not in (408, 429):
            raise InputError("{} refused: {} Check tracking_uri and its login.".format(*detail)) from None
        raise TransientError("{} did not answer: {}".format(*detail)) from None
