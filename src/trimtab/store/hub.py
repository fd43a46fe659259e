"""Models and data sets on the Hugging Face hub, at a fixed revision."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from trimtab.errors import InputError, TransientError

_DESCRIPTION = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "consolidated*"]


def model_revision(name: str) -> str:
    with _explained(name):
        return Path(hf_hub_download(name, "config.json")).parent.name


def dataset_revision(name: str) -> str:
    with _explained(name):
        return str(HfApi().dataset_info(name.partition(":")[0]).sha)


def download_model(name: str, revision: str, weights: str | None) -> Path:
    """The config and tokenizer, and the weight files that match `weights`."""
    wanted = [*_DESCRIPTION, weights] if weights else _DESCRIPTION
    with _explained(name):
        return Path(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns=_OTHER_FORMATS))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
        refused = isinstance(cause, HfHubHTTPError) and cause.response.status_code in (400, 401, 403, 404)
        if refused or isinstance(error, HFValidationError):
            raise InputError(
                f"{name} is no file or folder here, and the Hugging Face hub does not serve it. "
                "Check the name. For a private or gated one, set HF_TOKEN."
            ) from error
        if isinstance(error, OSError) and error.errno:  # the local disk, not the hub
            raise
        raise TransientError(
            f"{name} is no file or folder here, and the Hugging Face hub could not be asked for it "
            f"({type(error).__name__}). Check the name and the network."
        ) from error
