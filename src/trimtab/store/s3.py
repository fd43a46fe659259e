"""`Storage` on S3, through boto3 and the standard AWS settings."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import RetriesExceededError, S3UploadFailedError
from botocore import exceptions
from botocore.config import Config
from fsspec.utils import glob_translate

from trimtab.config.locations import refuse_login
from trimtab.errors import InputError, TransientError, TrimtabError

ATTEMPTS = 10  # with boto3's backoff, about a minute of outage
_TRANSIENT_CODES = ("RequestTimeout", "SlowDown", "ConditionalRequestConflict", "IncompleteBody")
_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.CredentialRetrievalError,  # the service that hands them out did not answer
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    RetriesExceededError,
)


class S3Storage:
    def __init__(self) -> None:
        with _explained("s3://"):
            session = boto3.Session()
            attempts = session._session.get_config_variable("max_attempts") or ATTEMPTS
            # Some stores refuse boto3's default checksums. Manifests hold a SHA-256 of every file anyway.
            config = Config(
                retries={"mode": "standard", "total_max_attempts": attempts},
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
            self.client = session.client("s3", config=config)

    def read(self, uri: str) -> bytes | None:
        with _explained(uri):
            try:
                return self.client.get_object(**_address(uri))["Body"].read()
            except self.client.exceptions.NoSuchKey:
                return None

    def write(self, uri: str, content: bytes, *, only_if_new: bool = False) -> bool:
        condition = {"IfNoneMatch": "*"} if only_if_new else {}
        with _explained(uri):
            try:
                self.client.put_object(**_address(uri), Body=content, **condition)
            except exceptions.ClientError as error:
                if error.response["Error"]["Code"] != "PreconditionFailed":
                    raise
                return False
        return True

    def upload(self, path: Path, uri: str) -> None:
        with _explained(uri):
            self.client.upload_file(str(path), **_address(uri))
        path.unlink()

    def fetch(self, uri: str, spare: Path) -> Path:
        self.copy(uri, spare)
        return spare

    def copy(self, uri: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _explained(uri):
            self.client.download_file(**_address(uri), Filename=str(path))

    def digest(self, uri: str) -> str:
        hashed = hashlib.sha256()  # an ETag is no hash of the content
        with _explained(uri):
            for chunk in self.client.get_object(**_address(uri))["Body"].iter_chunks(2**20):
                hashed.update(chunk)
        return hashed.hexdigest()

    def files(self, folder: str) -> list[str]:
        return list(self._starting_with(folder.rstrip("/") + "/"))

    def size(self, folder: str) -> int:
        return sum(self._starting_with(folder.rstrip("/") + "/").values())

    def matching(self, pattern: str) -> list[str]:
        candidates = self._starting_with(re.split(r"[*?\[]", pattern)[0])
        glob = re.compile(glob_translate(pattern))
        return [pattern] if pattern in candidates else [uri for uri in candidates if glob.match(uri)]

    def _starting_with(self, prefix: str) -> dict[str, int]:
        """Return each file's size, by URI, in order."""
        bucket, key = _address(prefix).values()
        with _explained(prefix):
            pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
            sizes = {entry["Key"]: entry["Size"] for page in pages for entry in page.get("Contents", [])}
        return {f"s3://{bucket}/{key}": sizes[key] for key in sorted(sizes) if not key.endswith("/")}

    def delete(self, uri: str) -> None:
        with _explained(uri):
            for file in [uri, *self.files(uri)]:
                self.client.delete_object(**_address(file))


def _address(uri: str) -> dict[str, Any]:
    refuse_login(uri)
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    try:
        yield
    except _TRANSIENT_ERRORS as error:
        raise TransientError(f"S3 did not answer for {uri}: {error}. Try again later.") from error
    except (exceptions.ClientError, S3UploadFailedError) as error:
        response = getattr(error, "response", None) or getattr(error.__context__, "response", {})
        code, status = response["Error"]["Code"], response["ResponseMetadata"]["HTTPStatusCode"]
        if status == 507 or "Quota" in code:
            raise TrimtabError(
                f"S3 has no room for {uri} ({code}). Free some space (`trimtab gc` finds old artifacts)."
            ) from error
        if status >= 500 or status == 429 or code in _TRANSIENT_CODES:
            raise TransientError(f"S3 failed on {uri} with {code}. Try again later.") from error
        remedy = "Check the bucket and the path." if status == 404 else "Check the AWS credentials and rights."
        raise InputError(f"S3 refused {uri} with {code}. {remedy}") from error
    except exceptions.BotoCoreError as error:
        raise InputError(f"Cannot use {uri}: {error}. Check the AWS_* settings.") from error
