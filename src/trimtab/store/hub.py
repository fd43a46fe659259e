"""Models and data sets on the Hugging Face hub, at a fixed revision."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import filter_repo_objects

from trimtab.config.locations import HubId
from trimtab.errors import InputError, TransientError, TrimtabError
from trimtab.store.artifacts import Store
from trimtab.store.hashing import digest

SAFETENSORS, PICKLED = "*.safetensors", "pytorch_model*.bin"
_ADAPTER, _HEADS = "adapter_config.json", "trimtab.heads"
_DESCRIPTION = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "consolidated*"]


def pin_model(source: str, store: Store | None) -> tuple[str, str]:
    """Return a model's digest and its commit.

    The digest is that of the first commit in which the store saw the same config, tokenizer and weights. So a commit
    that edits only the README keeps every key. The store remembers that digest by commit and by content.
    """
    name, revision, *_ = HubId.parse(source)
    with explained(source):
        try:
            snapshot = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        except EntryNotFoundError:
            snapshot = Path(hf_hub_download(name, _ADAPTER, revision=revision)).parent
    commit, own = snapshot.name, digest([name, snapshot.name])
    if store is None:
        return own, commit
    if known := store.read(f"hub/{own}.json").get("digest"):
        return known, commit
    try:
        files = _listing(name, commit, SAFETENSORS, PICKLED, _HEADS)
    except TransientError:
        if not _holds(snapshot, SAFETENSORS, PICKLED):
            raise
        return own, commit  # offline, with the model in the cache
    first = _remember(store, digest([name, files]), own)
    return _remember(store, own, first), commit


def adapter_config(source: str, commit: str) -> bytes | None:
    """Return the config of a repository that `pin_model` found to hold an adapter, and no model."""
    model, adapter = (
        try_to_load_from_cache(HubId.parse(source).name, file, revision=commit) for file in ("config.json", _ADAPTER)
    )
    return Path(adapter).read_bytes() if isinstance(adapter, str) and not isinstance(model, str) else None


def dataset_revision(source: str) -> str:
    name, revision, *_ = HubId.parse(source)
    with explained(source):
        return str(HfApi().dataset_info(name, revision=revision).sha)


def download_model(source: str, commit: str, weights: str | None) -> Path:
    """Return a folder with the config and tokenizer, and the weight files that match `weights`."""
    name, patterns = HubId.parse(source).name, [weights, _HEADS] if weights else []
    with explained(source):
        wanted = [*_DESCRIPTION, *patterns]
        folder = Path(snapshot_download(name, revision=commit, allow_patterns=wanted, ignore_patterns=_OTHER_FORMATS))
    # When the hub fails, as with 429, the library returns whatever its cache holds. The listing tells that apart.
    looks_whole = _holds(folder, SAFETENSORS, PICKLED) if weights else _holds(folder, "tokenizer*", "vocab*")
    if not looks_whole and not all((folder / path).exists() for path in _listing(name, commit, *patterns)):
        raise TransientError(f"The Hugging Face hub did not serve all of {source}. Try again later.")
    return folder


def _listing(name: str, commit: str, *weights: str) -> dict[str, str]:
    """Return the content hash of each file that describes the model or matches `weights`, by path."""
    with explained(name):
        entries = HfApi().list_repo_tree(name, revision=commit, recursive=True)
        hashes = {entry.path: entry.blob_id for entry in entries if isinstance(entry, RepoFile)}
    paths = filter_repo_objects(hashes, allow_patterns=[*_DESCRIPTION, *weights], ignore_patterns=_OTHER_FORMATS)
    return {path: hashes[path] for path in paths}


def _holds(folder: Path, *patterns: str) -> bool:
    return any(any(folder.rglob(pattern)) for pattern in patterns)


def _remember(store: Store, name: str, value: str) -> str:
    """Return the value that was stored first."""
    store.write(f"hub/{name}.json", {"digest": value}, only_if_new=True)
    return store.read(f"hub/{name}.json").get("digest", value)


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except TrimtabError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
        refused = isinstance(cause, HfHubHTTPError) and cause.response.status_code in (400, 401, 403, 404)
        if refused or isinstance(error, HFValidationError):
            raise InputError(
                f"{name} is no file or folder here, and the Hugging Face hub does not serve it. "
                "Check the name and any @revision. For a private or gated one, set HF_TOKEN."
            ) from error
        if isinstance(error, OSError) and error.errno:  # the local disk, not the hub
            raise
        raise TransientError(
            f"{name} is no file or folder here, and the Hugging Face hub could not be asked for it "
            f"({type(error).__name__}). Check the name and the network."
        ) from error
