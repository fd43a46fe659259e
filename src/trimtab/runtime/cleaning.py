"""Delete what nothing uses any more, from the store and from MLflow. Runs may start and end meanwhile."""

import logging
import math
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trimtab.config.schema import Config
from trimtab.data.snapshots import SNAPSHOTS
from trimtab.errors import TrimtabError
from trimtab.registry.champion_log import ChampionLog
from trimtab.registry.client import MODEL, Registry
from trimtab.registry.versions import Version
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.outcome import REPORT
from trimtab.runtime.usage import MODELS, PastRun, Usage
from trimtab.stages.catalog import STAGES, stages_of
from trimtab.store.artifacts import Store
from trimtab.tracking.history import HISTORY
from trimtab.tracking.run import delete_run, delete_texts
from trimtab.tracking.server import delete_artifacts

log = logging.getLogger(__name__)

RECORD = "manifest.json"  # the file by which a key's artifact is found


@dataclass(frozen=True)
class Garbage:
    folders: dict[str, list[str]]  # each STORE/STAGE/KEY, with the files that it held when it was listed
    versions: list[Version]
    runs: list[PastRun]
    outdated: list[PastRun]  # they stay, but lose all that quotes their traces


def find_garbage(config: Config, days: float = math.inf) -> Garbage:
    """Return what `retention` lets go, and the artifacts that no version uses and no run has used for `days`."""
    store = Store(config.store)
    stored = _listing(store)  # first, so that whatever a run stores in the meantime is not in it
    usage = Usage(config)
    usage.require_known_store({_key(folder) for folder in stored})
    if elsewhere := usage.gated_elsewhere:
        log.info("%d runs registered their models in another MLflow, so their artifacts stay.", len(elsewhere))
    unused = {_key(folder) for folder in stored} - usage.needed_keys(days)
    snapshots = {_key(folder) for folder in stored if folder.split("/")[-2] == SNAPSHOTS}
    if days == math.inf:  # a run that failed early has left a snapshot that no plan names
        unused &= {key for run in usage.old_runs for key in run.keys} | snapshots
    if any(run.days_over < 0 and not run.plan for run in usage.runs):  # its snapshot comes before its plan
        unused -= snapshots
    folders = {folder: files for folder, files in sorted(stored.items()) if _key(folder) in unused}
    return Garbage(folders, usage.expiring_versions, usage.expiring_runs, _outdated(usage, days))


def delete_garbage(config: Config, garbage: Garbage, days: float = math.inf) -> Garbage:
    """Delete the part that is still garbage, and return it.

    A run writes down its keys before it looks for their artifacts. So these are hidden first, and the runs are read
    again: a run that started in time gets its artifacts back, and a later one makes them anew, in other folders.
    """
    storage = Store(config.store).storage
    uris = [uri for files in garbage.folders.values() for uri in files if uri.endswith(f"/{RECORD}")]
    records = {uri: record for uri in uris if (record := storage.read(uri)) is not None}
    folders: dict[str, list[str]] = {}
    try:
        for uri in records:
            storage.delete(uri)
        usage = Usage(config)
        needed = usage.needed_keys(days)
        numbers = {version.number for version in garbage.versions}
        versions = [version for version in usage.expiring_versions if version.number in numbers]
        if not _mark_expired(config, versions):
            log.info("An old version is becoming the champion again, so nothing was deleted.")
            return Garbage({}, [], [], [])
        folders = {folder: files for folder, files in garbage.folders.items() if _key(folder) not in needed}
    finally:
        doomed = {uri for files in folders.values() for uri in files}
        for uri in records.keys() - doomed:
            storage.write(uri, records[uri], only_if_new=True)

    names = {run.execution.name for run in garbage.runs}
    runs = [run for run in usage.expiring_runs if run.execution.name in names]
    for version in versions:
        delete_artifacts(version.source, config.tracking_uri)
    for folder, files in folders.items():
        _delete_attempts(Store(config.store), folder, files)
    for run in runs:  # last, since a run's record is how an interrupted cleaning finds its artifacts again
        if run.in_mlflow:
            delete_run(config.tracking_uri, run.in_mlflow)
        run.execution.mark_logged()
        run.execution.erase("begun")
        storage.delete(run.execution.folder)
    spared = {key for run in usage.live_runs(days) for key in run.keys}
    for run in (outdated := _outdated(usage, days)):
        _erase_quotes(run, config.tracking_uri, spared)
    return Garbage(folders, versions, runs, outdated)


def _outdated(usage: Usage, days: float) -> list[PastRun]:
    staying = [run for run in usage.outdated_runs(days) if run not in usage.expiring_runs]
    return [run for run in staying if not run.execution.read("erased")]


def _erase_quotes(run: PastRun, tracking_uri: str, spared: set[str]) -> None:
    """Delete a run's report, samples and warnings. Its models, records and metrics stay."""
    store = run.execution.store
    for stage, key in run.keys_of(*MODELS).items():
        if key not in spared and (artifact := store.find(stage, key)):
            artifact.manifest.warnings.clear()
            store.remove_hidden(artifact, HISTORY)
    results: Record = {stage: result | {"warnings": []} for stage, result in run.execution.results().items()}
    for stage, result in results.items():
        run.execution.write(stage, result)
    if outcome := run.execution.read("outcome"):
        run.execution.write("outcome", outcome | {"stages": results})
    store.storage.delete(f"{run.execution.folder}/{REPORT}")
    if run.in_mlflow:
        delete_texts(tracking_uri, run.in_mlflow, but=MODEL)
    run.execution.write("erased", {"time": time.time()})


def _mark_expired(config: Config, versions: list[Version]) -> bool:
    """Mark them all, or none if one is in use.

    This marks and then looks for holds. A rollback holds and then looks for the mark. So one of them sees the other.
    """
    registry = Registry(config.tracking_uri, config.name)
    for version in versions:
        registry.mark_expired(version)
    if versions and ChampionLog(registry, Store(config.store)).in_use() & {version.number for version in versions}:
        for version in versions:
            registry.unmark_expired(version)
        return False
    return True


def apply_retention(execution: Execution) -> None:
    """Clean up after a run of the whole pipeline. A failure to do so is no failure of the run."""
    try:
        config = execution.config
        stages = execution.read("plan").get("stages", {"start": []})  # none, if nothing was new
        if not config.retention or (stages and stages.keys() != stages_of(config).keys()):
            return
        garbage = find_garbage(config)
        if garbage.folders or garbage.versions or garbage.runs or garbage.outdated:
            gone = delete_garbage(config, garbage)
            counts = len(gone.folders), len(gone.versions), len(gone.runs)
            log.info("Retention deleted %d artifacts, the files of %d versions, and %d runs.", *counts)
    except (TrimtabError, OSError) as fault:
        log.warning("Retention could not clean up. The next run tries again. %s", fault)


def _listing(store: Store) -> dict[str, list[str]]:
    """Return the files of each STORE/STAGE/KEY."""
    listing = defaultdict(list)
    for kind in (*STAGES, SNAPSHOTS, "checkpoints"):
        for uri in store.storage.files(root := f"{store.root}/{kind}"):
            listing[f"{root}/{uri.removeprefix(root).split('/')[1]}"].append(uri)
    return listing


def _delete_attempts(store: Store, folder: str, files: list[str]) -> None:
    """Delete the attempts that were listed. A run may be writing another one beside them."""
    depth = 2 if folder.split("/")[-2] == "checkpoints" else 1  # STEP/ATTEMPT, or ATTEMPT
    below = {tuple(uri.removeprefix(folder).split("/")[1:][:depth]) for uri in files if not uri.endswith(f"/{RECORD}")}
    for parts in below:
        store.storage.delete("/".join([folder, *parts]))
    if "://" not in folder:
        for parent in (*(Path(folder, *parts).parent for parts in below), Path(folder)):
            with suppress(OSError):  # unless it is empty
                parent.rmdir()


def _key(folder: str) -> str:
    return folder.rpartition("/")[2]
