"""List or delete what nothing uses any more, with its sizes."""

from typing import Any

from trimtab.config.schema import Config
from trimtab.registry.client import Registry
from trimtab.runtime.cleaning import delete_garbage, find_garbage
from trimtab.store.artifacts import Store

DEFAULT_DAYS = 30


def clean(config: Config, older_than: float | None, delete: bool) -> dict[str, Any]:
    """Return the result of `trimtab gc`. `older_than`, if it is given, stands in for `retention.days` too."""
    if config.retention and older_than is not None:
        config = config.model_copy(update={"retention": config.retention.model_copy(update={"days": older_than})})
    days = DEFAULT_DAYS if older_than is None else older_than
    storage, registry = Store(config.store).storage, Registry(config.tracking_uri, config.name)

    garbage = find_garbage(config, days)
    sizes = {folder: storage.size(folder) for folder in garbage.folders}
    sizes |= {version.uri: registry.size(version) for version in garbage.versions}
    sizes |= {run.execution.folder: storage.size(run.execution.folder) for run in garbage.runs}
    if delete:
        garbage = delete_garbage(config, garbage, days)

    places = [*garbage.folders, *(version.uri for version in garbage.versions)]
    places += [run.execution.folder for run in garbage.runs]
    expiring = {version.number for version in garbage.versions}
    kept = [version for version in registry.versions() if not version.is_expired and version.number not in expiring]
    return {
        "unused": list(garbage.folders),
        "versions": sorted(expiring),
        "runs": [run.execution.name for run in garbage.runs],
        "erased": [run.execution.name for run in garbage.outdated],
        "sizes": {place: sizes[place] for place in places},
        "bytes": sum(sizes[place] for place in places),
        "deleted": delete,
        "kept_versions": len(kept),
        "kept_version_bytes": sum(map(registry.size, kept)),
    }
