"""Connect to the Kubernetes cluster that KUBECONFIG names, and explain its failures."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from trimtab.errors import InputError, TransientError
from trimtab.redaction import redacted


def kubeconfig() -> str | None:
    """Return the kubeconfig that kubectl would use, if there is one."""
    files = os.environ.get("KUBECONFIG") or "~/.kube/config"
    return files if any(Path(file).expanduser().is_file() for file in files.split(os.pathsep)) else None


@dataclass(frozen=True)
class Cluster:
    client: client.ApiClient
    namespace: str

    @classmethod
    def connect(cls, namespace: str | None = None) -> Self:
        """The namespace defaults to that of the current context."""
        if not (file := kubeconfig()):
            raise InputError("There is no kubeconfig. Set KUBECONFIG for Argo, or pass --host for Kubeflow Pipelines.")
        try:
            _, current = config.list_kube_config_contexts(file)
            api = config.new_client_from_config(file)
        except config.ConfigException as error:
            raise InputError(f"{file} cannot be used: {error} Check KUBECONFIG.") from None
        return cls(api, namespace or current["context"].get("namespace", "default"))

    @contextmanager
    def explained(self) -> Iterator[None]:
        where = redacted(f"Kubernetes at {self.client.configuration.host}")
        try:
            yield
        except client.ApiException as error:
            if 400 <= (error.status or 500) < 500 and error.status != 429:
                raise InputError(
                    f"{where} refused with {error.status}: {redacted(str(error.body)).strip()[:500]} "
                    f"Check that Argo Workflows is installed, and your rights in the namespace {self.namespace}."
                ) from None
            raise TransientError(f"{where} failed with {error.status}. Try again later.") from None
        except HTTPError as error:
            raise TransientError(f"{where} did not answer ({type(error).__name__}). Check KUBECONFIG.") from None
