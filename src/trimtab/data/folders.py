"""Choose which of a folder's files are its data."""

import logging
import re
from pathlib import PurePosixPath

from trimtab.config.locations import DATA_SUFFIXES, data_suffix

log = logging.getLogger(__name__)

# What `save_to_disk`, the hub and Excel keep beside the rows.
_NOT_DATA = re.compile(
    r"(state|dataset_dict|dataset_infos?)\.json|cache-\w+\.arrow|(readme|licen[cs]e)\.txt|~\$.*", re.IGNORECASE
)
_HELD_OUT = "test|validation|valid|val|dev|eval"


def data_files(folder: str, uris: list[str]) -> list[str]:
    """Return the files to read. A test or validation split beside other data is left out, with a warning."""
    paths = {uri: uri.removeprefix(folder.rstrip("/")).lower() for uri in uris if _is_data(uri)}
    exported = {path.partition(".")[0] for path in paths.values() if data_suffix(path) != ".xlsx"}
    copies = [uri for uri, path in paths.items() if data_suffix(path) == ".xlsx" and path.partition(".")[0] in exported]
    held_out = held_out_splits(paths)
    if copies:
        log.warning("%s is not read, since the folder has a file of the same name in another format.", copies[0])
    if held_out:
        log.warning(
            "%s is a test or validation split, so it is not read%s. To test on it, name it in data.validation.",
            held_out[0],
            f", nor are {len(held_out) - 1} more such files" if held_out[1:] else "",
        )
    return [uri for uri in paths if uri not in copies and uri not in held_out]


def held_out_splits(paths: dict[str, str]) -> list[str]:
    """Return the URIs of the test and validation splits that lie beside other data, given each one's own path.

    Beside a `train` split, the word alone marks one. Otherwise it must end the name, so `dev-team.csv` is data.
    """
    if training := [uri for uri, path in paths.items() if re.search(r"(?<![a-z])train(ing)?(?![a-z])", path)]:
        mark = rf"(?<![a-z])({_HELD_OUT})(?![a-z])"
    else:
        mark = rf"(?<![a-z])({_HELD_OUT})([-_]\d+-of-\d+[^/]*)?[./]"
    found = [uri for uri, path in paths.items() if uri not in training and re.search(mark, path)]
    return found if len(found) < len(paths) else []


def _is_data(uri: str) -> bool:
    return data_suffix(uri) in DATA_SUFFIXES and not _NOT_DATA.fullmatch(PurePosixPath(uri).name)
