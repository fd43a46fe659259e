"""Choose the files to read from a folder of data, and say which are left out."""

import logging
import os
import re
from pathlib import Path, PurePosixPath

from trimtab.config.suffixes import COMPRESSIONS, DATA_SUFFIXES, data_suffix
from trimtab.errors import InputError
from trimtab.store.storage import storage_for

log = logging.getLogger(__name__)

# What `save_to_disk`, the hub and Excel keep beside the rows.
_NOT_DATA = re.compile(
    r"(state|dataset_dict|dataset_infos?)\.json|cache-\w+\.arrow|(readme|licen[cs]e)(\.txt)?|.*\.md|~\$.*"
)
_HELD_OUT = "test|validation|valid|val|dev|eval"


def files_below(folder: str) -> list[str]:
    """Return the URIs of a folder's files, sorted. Links are followed, and each folder is listed once."""
    if "://" in folder:
        return storage_for(folder).files(folder)
    uris, seen, waiting = [], set(), [folder] * Path(folder).is_dir()
    for root in waiting:  # links come last, so a folder that is also linked keeps its own name
        for parent, folders, names in os.walk(root, onerror=_refuse):
            if (real := Path(parent).resolve()) in seen or real in Path(folder).resolve().parents:
                log.warning(
                    "%s is not read, since it links to a folder that is read already, or that holds this one.", parent
                )
                folders.clear()
                continue
            seen.add(real)
            folders.sort()
            waiting += filter(os.path.islink, (f"{parent}/{name}" for name in folders))
            uris += [f"{parent}/{name}" for name in names]
    return sorted(uris)


def data_files(folder: str, uris: list[str]) -> list[str]:
    """Return the files to read. Any other that may hold data draws a warning."""
    paths = {
        uri: uri.removeprefix(folder.rstrip("/")).lower() for uri in uris if not uri.endswith("/")
    }  # S3 marks folders so
    paths = {uri: path for uri, path in paths.items() if not _NOT_DATA.fullmatch(path.rpartition("/")[2])}

    def leave_out(found: list[str], reason: str, remedy: str) -> None:
        if found:
            more = f", nor are {len(found) - 1} more such files" if found[1:] else ""
            log.warning("%s %s, so it is not read%s. %s", found[0], reason, more, remedy)
        for uri in found:
            del paths[uri]

    # Tools keep their own files under such names: Spark's _temporary, Delta's _delta_log, Jupyter's checkpoints.
    hidden = {uri for uri, path in paths.items() if re.search(r"/[._]", path)}
    paths = {uri: path for uri, path in paths.items() if uri not in hidden or data_suffix(path) in DATA_SUFFIXES}
    leave_out(
        [uri for uri in paths if uri in hidden],
        "has a name or a folder that starts with _ or a dot",
        "To read it, rename that, or use a glob.",
    )
    broken = [uri for uri in paths if Path(uri).is_symlink() and not Path(uri).exists()]
    leave_out(broken, "is a broken link", "Mend it, or remove it.")
    unknown = [uri for uri in paths if data_suffix(uri) not in DATA_SUFFIXES]
    leave_out(unknown, "has no known format", f"If it is data, save it as one of {', '.join(DATA_SUFFIXES)}.")
    leave_out(_copies(paths), "has the name of a file in another format", "If it is no copy of that, rename it.")
    leave_out(held_out_splits(paths), "is a test or validation split", "To test on it, name it in data.validation.")
    return list(paths)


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


def _copies(paths: dict[str, str]) -> list[str]:
    """Return the URIs of workbooks that lie beside their exports, and of archives that lie beside their content."""
    exported = {path.partition(".")[0] for path in paths.values() if data_suffix(path) != ".xlsx"}
    present = set(paths.values())
    return [
        uri
        for uri, path in paths.items()
        if (path.endswith(".xlsx") and path.partition(".")[0] in exported)
        or (PurePosixPath(path).suffix in COMPRESSIONS and path.rpartition(".")[0] in present)
    ]


def _refuse(error: OSError) -> None:
    raise InputError(f"{error.filename} cannot be listed: {error.strerror}. Let this user read it.") from error
