"""The files of a data set on the Hugging Face hub, at one commit.

`datasets` only says which files a split has, and is shown a local copy of the repository whose data files are empty.
Asked for the hub's, it takes a request that fails for a missing file, or falls back on the rows of another commit.
trimtab then reads the files as it reads local ones, since `datasets` guesses types: 007 becomes 7.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from zipfile import BadZipFile

import datasets
from datasets.exceptions import DatasetsError
from huggingface_hub import HfApi, hf_hub_download

from trimtab.config.locations import HubId
from trimtab.config.suffixes import DATA_SUFFIXES, data_suffix
from trimtab.errors import InputError
from trimtab.store.hub import explained

_CARDS = ("README.md", ".huggingface.yaml", "dataset_infos.json")
# A card's other options, such as the `field` that holds a JSON file's rows, change which rows a file has.
_PLAIN_OPTIONS = {"name", "version", "description", "data_dir", "data_files", "features", "sep"}


def download(source: str, commit: str) -> Iterator[tuple[str, Path]]:
    """Yield the name and the local path of each of the split's files. Each is fetched when it is reached."""
    name, _, configuration, split = HubId.parse(source)
    with tempfile.TemporaryDirectory(prefix="trimtab-") as scratch, _explaining_faults(source):
        copy, cache = Path(scratch, "repository").resolve(), f"{scratch}/cache"
        _outline(name, commit, copy)
        config = datasets.load_dataset_builder(str(copy), configuration, cache_dir=cache).config
        if (split := split or "train") not in config.data_files:
            raise ValueError(f"It has no {split} split, only {', '.join(config.data_files)}")
        paths = [Path(file).relative_to(copy).as_posix() for file in config.data_files[split]]
        if all(data_suffix(path) in DATA_SUFFIXES for path in paths) and not _has_options(config):
            yield from ((f"{source}/{path}", _fetch(name, commit, path, copy)) for path in paths)
        else:  # `datasets` turns what only it reads, such as zip archives, into Arrow files
            files = {split: [str(_fetch(name, commit, path, copy)) for path in paths]}
            rows = datasets.load_dataset(str(copy), configuration, data_files=files, split=split, cache_dir=cache)
            converted = [Path(file["filename"]) for file in rows.cache_files]
            yield from ((f"{source}/{file.name}", file) for file in converted)


def _outline(name: str, commit: str, copy: Path) -> None:
    """Lay the repository out with empty files. Cards are fetched, and so are archives that must hold the data."""
    with explained(name):
        paths = HfApi().list_repo_files(name, repo_type="dataset", revision=commit)
    has_plain_data = any(data_suffix(path) in DATA_SUFFIXES for path in paths if path not in _CARDS)
    copy.mkdir()
    for path in paths:
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        (copy / path).touch()
        if path in _CARDS or (path.endswith(".zip") and not has_plain_data):
            _fetch(name, commit, path, copy)


def _fetch(name: str, commit: str, path: str, copy: Path) -> Path:
    """Download a file to the hub's cache, and link it in place of the empty one."""
    with explained(name):
        cached = hf_hub_download(name, path, repo_type="dataset", revision=commit)
    (copy / path).unlink()
    (copy / path).symlink_to(cached)
    return copy / path


def _has_options(config: datasets.BuilderConfig) -> bool:
    return any(getattr(config, each.name) != each.default for each in fields(config) if each.name not in _PLAIN_OPTIONS)


@contextmanager
def _explaining_faults(source: str) -> Iterator[None]:
    try:
        yield
    except (DatasetsError, FileNotFoundError, ValueError, BadZipFile) as error:
        raise InputError(
            f"{source} cannot be read: {str(error.__cause__ or error).rstrip('.')}. "
            "Check its data files, and write it as owner/name[:configuration]:split."
        ) from error
